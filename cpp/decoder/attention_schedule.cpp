#include "decoder/attention_schedule.h"

#include "base/sizes.h"
#include "kernels/kernels.h"
#include "program/program.h"
#include "runtime/board.h"
#include "schedule/knobs.h"
#include "schedule/shares.h"

namespace intelgemm {
namespace {

constexpr int kFewestBatchQueries = 4;
constexpr int kUsualBatchQueries = 64;
constexpr int kMostChunks = 8;

// Whether its rows are a token and its guesses, rather than a prompt.
bool decodes(const Sequence& sequence) { return sequence.rows <= kMaxDecodeRows; }

}  // namespace

AttentionSchedule::AttentionSchedule(Program& program, const Pass& pass, const StateShape& shape,
                                     int heads_per_kv, int most_selected)
    : shape(shape),
      heads_per_kv(heads_per_kv),
      most_selected(most_selected),
      batches(program.memory()),
      items(program.memory()),
      shared_blocks(program.memory()),
      split_queries(program.memory()),
      node_ends_(program.team().node_ends) {
  const int lone_head_size = lone_head_batch_size(pass);
  const int prompt_size = prompt_batch_size(pass);
  for (int number = 0; number < int(pass.sequences.size()); ++number) {
    const Sequence& sequence = pass.sequences[number];
    add_sequence(sequence, number, count_batches(sequence, lone_head_size, prompt_size));
  }
  add_items(pass.knobs);
  if (prompt_size > 0) {
    for (int cluster = 0; cluster < shape.clusters(nodes()); ++cluster) spread_prompts(pass.knobs, cluster);
  }
  lay_out_items();
  choose_shares(pass.knobs);
}

AttentionSchedule::Items AttentionSchedule::items_in(int share, int chunk, int of_chunks) const {
  const auto [begin, end] =
      cost_range(share, shares, node_ends_, [this](int node) { return cost_before(node); });
  auto first_from = [this](int64_t cost) {
    auto is_before = [cost](const WorkItem& item) { return item.start + item.cost / 2 < cost; };
    return std::partition_point(items.data(), items.data() + items.size(), is_before);
  };
  return {.first = first_from(begin + chunk_start(end - begin, chunk, of_chunks)),
          .end = first_from(begin + chunk_start(end - begin, chunk + 1, of_chunks))};
}

bool AttentionSchedule::fits_its_sequences() const {
  for (const QueryBatch& batch : batches) {
    const BlockRange seen = blocks_seen(batch.sequence, batch.first_query, batch.first_query + batch.queries);
    if (seen.first != batch.blocks.first || seen.end != batch.blocks.end) return false;
  }
  return true;
}

// The most queries in a batch of a few rows with a lone key head, as in latent attention. Large batches
// repack each block less often, but none should have more than an even share of work in its longest section.
int AttentionSchedule::lone_head_batch_size(const Pass& pass) const {
  int64_t blocks = 0;
  int longest_section = 1;
  for (const Sequence& sequence : pass.sequences) {
    const int last_block = last_seen(sequence, sequence.rows - 1) / kBlockKeys;
    blocks += (last_block + 1) * (decodes(sequence) ? sequence.rows : 1);
    // The last section may be nearly empty, so the one before it counts.
    const int section = section_of(last_block);
    if (section > 0)
      longest_section = std::max(longest_section, first_block_of(section) - first_block_of(section - 1));
  }
  const int64_t even_share = heads_per_kv * blocks / longest_section / pass.knobs.threads;
  return int(std::clamp<int64_t>(even_share, kFewestBatchQueries, kMaxBatchQueries));
}

// The most queries in a batch of a prompt, or 0 if there is none. Where it can, it gives each thread one
// batch of whole tiles.
int AttentionSchedule::prompt_batch_size(const Pass& pass) const {
  int64_t queries = 0;
  for (const Sequence& sequence : pass.sequences)
    if (!decodes(sequence)) queries += int64_t(sequence.rows) * heads_per_kv * shape.heads;
  const int64_t even_share = round_up(ceil_div(queries, pass.knobs.threads), kAmxRows);
  return even_share <= kMaxBatchQueries ? int(even_share) : kUsualBatchQueries;
}

// For each of the sequence's key heads.
int AttentionSchedule::count_batches(const Sequence& sequence, int lone_head_size, int prompt_size) const {
  const bool takes_lone_size = shape.heads == 1 && decodes(sequence);
  // Each row selects keys of its own, so no batch spans two.
  if (selects_keys())
    return sequence.rows * int(ceil_div(heads_per_kv, takes_lone_size ? lone_head_size : kMaxBatchQueries));
  const int size = takes_lone_size ? lone_head_size : decodes(sequence) ? kUsualBatchQueries : prompt_size;
  return int(ceil_div(int64_t(sequence.rows) * heads_per_kv, size));
}

void AttentionSchedule::add_sequence(const Sequence& sequence, int number, int batch_count) {
  const int64_t queries = int64_t(sequence.rows) * heads_per_kv;
  bytes += blocks_seen(sequence, 0, int(queries)).size() * shape.heads * shape.block_bytes;

  const bool has_several_batches = batch_count > 1;
  const bool shares_blocks =
      has_several_batches && !decodes(sequence) && shape.heads == 1 && !shape.has_window() && !selects_keys();
  const int first_shared = shares_blocks ? add_shared_blocks(sequence) : -1;

  if (selects_keys() || shares_blocks || (has_several_batches && !decodes(sequence))) {
    storing = Storing::in_stage;
  } else if (has_several_batches) {
    storing = std::max(storing, Storing::as_chores);
  }

  for (int kv_head = 0; kv_head < shape.heads; ++kv_head) {
    for (int batch = 0; batch < batch_count; ++batch) {
      const int first = int(queries * batch / batch_count);
      const int end = int(queries * (batch + 1) / batch_count);
      batches.push_back({.sequence = sequence,
                         .kv_head = kv_head,
                         .kv_index = number * shape.heads + kv_head,
                         .first_query = first,
                         .queries = end - first,
                         .blocks = blocks_seen(sequence, first, end),
                         .first_shared = first_shared});
      largest_batch = std::max(largest_batch, end - first);
    }
  }
}

// Lists all the blocks of the sequence whose batches come next. Returns the index of the first.
int AttentionSchedule::add_shared_blocks(const Sequence& sequence) {
  const int first = int(shared_blocks.size());
  for (int block = 0; block * kBlockKeys < sequence.end_position(); ++block)
    shared_blocks.push_back({.batch = int(batches.size()), .block = block});
  return first;
}

void AttentionSchedule::add_items(const LightKnobs& knobs) {
  int64_t total_cost = 0;
  for (const QueryBatch& batch : batches) total_cost += cost_of(batch, batch.blocks);
  const int threads = knobs.threads_for(total_cost);

  int64_t start = 0;
  for (int number = 0; number < int(batches.size()); ++number) {
    const QueryBatch& batch = batches[number];
    if (should_split(batch, start, total_cost, threads)) {
      add_split_items(number);
    } else {
      add_item(number, batch.blocks);
    }
    start += cost_of(batch, batch.blocks);
  }
}

// `start` is the cost of the batches before this one.
bool AttentionSchedule::should_split(const QueryBatch& batch, int64_t start, int64_t total_cost,
                                     int threads) const {
  if (threads == 1 || batch.blocks.end_section() - batch.blocks.first_section() <= 1) return false;
  // A prompt has batches enough, and its partials would take much memory.
  if (!decodes(batch.sequence)) return false;
  // Its sections lie on different nodes.
  if (!shape.keeps_heads_whole(nodes())) return true;

  const int64_t cost = cost_of(batch, batch.blocks);
  const bool is_large = 8 * threads * cost > total_cost;  // over an eighth of a share
  // Small items help to balance only where a share ends. On one node it is known where that is.
  auto share_at = [&](int64_t at) { return at * threads / total_cost; };
  const bool may_end_a_share = nodes() > 1 || share_at(start + cost) > share_at(start);
  return is_large && may_end_a_share;
}

void AttentionSchedule::add_split_items(int number) {
  QueryBatch& batch = batches[number];
  batch.first_partial = partials;
  for (int section = batch.blocks.first_section(); section < batch.blocks.end_section(); ++section) {
    add_item(number, batch.blocks.in_section(section));
    partials += batch.queries;
  }
  for (int index = 0; index < batch.queries; ++index)
    split_queries.push_back({.batch = number, .index = index});
}

void AttentionSchedule::add_item(int number, BlockRange blocks) {
  const QueryBatch& batch = batches[number];
  items.push_back({.cost = cost_of(batch, blocks),
                   .node = shape.node_of(batch.kv_head, section_of(blocks.end - 1), nodes()),
                   .batch = number,
                   .blocks = blocks});
}

// A prompt's item reads from all the nodes of its cluster alike, so it may run on any of them. It is long, so
// a thread that got two would hold up all the others.
void AttentionSchedule::spread_prompts(const LightKnobs& knobs, int cluster) {
  const int size = nodes() / shape.clusters(nodes());
  const int first_seat = cluster > 0 ? node_ends_[cluster * size - 1] : 0;
  const int its_seats = node_ends_[(cluster + 1) * size - 1] - first_seat;
  auto is_spread = [&](const WorkItem& item) {
    const QueryBatch& batch = batches[item.batch];
    return !decodes(batch.sequence) && shape.cluster_of(batch.kv_head, nodes()) == cluster;
  };
  int64_t count = 0;
  int64_t total_cost = 0;
  for (const WorkItem& item : items) {
    if (!is_spread(item)) continue;
    ++count;
    total_cost += item.cost;
  }
  const bool has_a_thread_each = count * seats() <= int64_t(knobs.threads) * its_seats;
  int64_t start = 0;
  for (WorkItem& item : items) {
    if (!is_spread(item)) continue;
    if (has_a_thread_each) item.cost = total_cost / count;
    const int seat = first_seat + int((start + item.cost / 2) * its_seats / total_cost);
    item.node = int(std::upper_bound(node_ends_.begin(), node_ends_.end(), seat) - node_ends_.begin());
    start += item.cost;
  }
}

void AttentionSchedule::lay_out_items() {
  auto by_node = [](const WorkItem& a, const WorkItem& b) { return a.node < b.node; };
  if (nodes() > 1) std::stable_sort(items.begin(), items.end(), by_node);
  int64_t start = 0;
  for (WorkItem& item : items) {
    item.start = start;
    start += item.cost;
  }
}

// A node's items go to its own shares. So the busiest node says how many it takes, as if all had as much.
void AttentionSchedule::choose_shares(const LightKnobs& knobs) {
  int64_t most_cost = 0;
  int64_t most_items = 0;
  for (int node = 0; node < nodes(); ++node) {
    most_cost = std::max(most_cost, cost_before(node + 1) - cost_before(node));
    most_items = std::max(most_items, int64_t(items_before(node + 1) - items_before(node)));
  }
  const int64_t most_useful = most_items * nodes() + nodes() - 1;
  shares = int(std::min<int64_t>(knobs.threads_for(most_cost * nodes()), most_useful));
  if (shares == 1) return;
  // What is left of a share halves with each chunk, down to about one item.
  while (chunks < kMostChunks && (size_t(shares) << chunks) <= items.size()) ++chunks;
}

BlockRange AttentionSchedule::blocks_seen(const Sequence& sequence, int first_query, int end_query) const {
  const int first_row = first_query / heads_per_kv;
  const int last_row = (end_query - 1) / heads_per_kv;
  return {.first = shape.first_block_seen(sequence.position + first_row),
          .end = last_seen(sequence, last_row) / kBlockKeys + 1};
}

// In the bytes that take as long to read.
int64_t AttentionSchedule::cost_of(const QueryBatch& batch, BlockRange blocks) const {
  constexpr int kRidgeQueries = 6;  // up to about this many, reading a block takes longer than the arithmetic
  return shape.block_bytes * blocks.size() * std::max(batch.queries, kRidgeQueries) / kRidgeQueries;
}

size_t AttentionSchedule::items_before(int node) const {
  auto is_before = [node](const WorkItem& item) { return item.node < node; };
  return size_t(std::partition_point(items.begin(), items.end(), is_before) - items.begin());
}

int64_t AttentionSchedule::cost_before(int node) const {
  const size_t first = items_before(node);
  return first < items.size() ? items[first].start : items.back().start + items.back().cost;
}

}  // namespace intelgemm
