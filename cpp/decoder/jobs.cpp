#include "decoder/jobs.h"

namespace intelgemm {
namespace {

// In bytes. Up to about this many queries, reading a block takes longer than the arithmetic on it.
int64_t cost_of(const KeysShape& shape, int queries, int blocks) {
  constexpr int kRidgeQueries = 6;
  return shape.block_bytes * blocks * std::max(queries, kRidgeQueries) / kRidgeQueries;
}

}  // namespace

AttentionJobs::AttentionJobs(Program& program, const Pass& pass, const KeysShape& keys_shape, int key_readers)
    : shape(keys_shape),
      readers(key_readers),
      batches(program.memory()),
      jobs(program.memory()),
      shared_blocks(program.memory()),
      merges(program.memory()),
      node_ends_(program.team().node_ends) {
  int64_t total = 0;
  // With one key head for many queries, as in latent attention, a short context needs low batches to fill a
  // team.
  int64_t sections = 0;
  for (const Sequence& sequence : pass.sequences)
    sections += shape.heads * (section_of((sequence.position + sequence.rows - 1) / kBlockKeys) + 1);
  const int64_t height = std::clamp<int64_t>(readers * sections / pass.knobs.threads, 12, kMaxBatchQueries);
  for (const Sequence& sequence : pass.sequences) {
    const int64_t queries = int64_t(sequence.rows) * readers;
    const int64_t parts =
        ceil_div(queries, shape.heads == 1 && sequence.rows == 1 ? height : kUsualBatchQueries);
    jobs_store = jobs_store && parts == 1;
    const bool shares_blocks =
        parts > 1 && sequence.rows > 1 && shape.heads == 1 && shape.window >= kMaxPositions;
    const int first_shared = shares_blocks ? int(shared_blocks.size()) : -1;
    for (int block = 0; shares_blocks && block * kBlockKeys < sequence.position + sequence.rows; ++block)
      shared_blocks.emplace_back(batches.size(), block);
    for (int head = 0; head < shape.heads; ++head) {
      for (int64_t part = 0; part < parts; ++part) {
        const int first = int(queries * part / parts), end = int(queries * (part + 1) / parts);
        const int first_block = shape.first_block_seen(sequence.position + first / readers);
        const int end_block = (sequence.position + (end - 1) / readers) / kBlockKeys + 1;
        batches.push_back({sequence, head, first, end - first, first_block, end_block, -1, first_shared});
        tallest = std::max(tallest, end - first);
        total += cost_of(shape, end - first, end_block - first_block);
      }
    }
  }
  shares = pass.knobs.threads_for(total);

  const int nodes = int(node_ends_.size());
  int64_t start = 0;
  for (QueryBatch& batch : batches) {
    auto add_job = [&](int first_block, int end_block) {
      jobs.push_back({0, cost_of(shape, batch.count, end_block - first_block),
                      shape.node_of(batch.head, section_of(end_block - 1), nodes),
                      int(&batch - batches.data()), first_block, end_block});
    };
    // A prompt has batches enough, and its states would take much memory.
    const bool may_split = shares > 1 && batch.sequence.rows <= kMaxDecodeRows &&
                           batch.end_section() - batch.first_section() > 1;
    const int64_t cost = cost_of(shape, batch.count, batch.end_block - batch.first_block);
    // On one node it is known where each share ends, and only there do fine jobs help to balance.
    const bool ends_share = nodes > 1 || (start + cost) * shares / total > start * shares / total;
    const bool is_large = 8 * shares * cost > total;
    start += cost;
    if (!may_split || (!(is_large && ends_share) && shape.keeps_heads_whole(nodes))) {
      add_job(batch.first_block, batch.end_block);
      continue;
    }
    batch.first_state = states;
    for (int section = batch.first_section(); section < batch.end_section(); ++section) {
      add_job(std::max(batch.first_block, first_block_of(section)),
              std::min(batch.end_block, first_block_of(section + 1)));
      states += batch.count;
    }
    for (int query = 0; query < batch.count; ++query) merges.emplace_back(&batch - batches.data(), query);
  }
  if (nodes > 1)
    std::stable_sort(jobs.begin(), jobs.end(), [](const Job& a, const Job& b) { return a.node < b.node; });
  for (size_t i = 1; i < jobs.size(); ++i) jobs[i].start = jobs[i - 1].start + jobs[i - 1].cost;
  shares = std::min(shares, int(jobs.size()));
  // What is left of a share halves with each chunk, down to about one job.
  while (shares > 1 && chunks < 8 && size_t(shares) << chunks <= jobs.size()) ++chunks;
}

int64_t AttentionJobs::node_start(int node) const {
  const auto first =
      std::partition_point(jobs.begin(), jobs.end(), [=](const Job& job) { return job.node < node; });
  return first == jobs.end() ? jobs.back().start + jobs.back().cost : first->start;
}

std::pair<const Job*, const Job*> AttentionJobs::jobs_in(int share, int chunk, int of_chunks) const {
  const auto [begin, end] = cost_range(share, shares, node_ends_, [&](int node) { return node_start(node); });
  auto first_from = [&, begin = begin, end = end](int index) {
    const int64_t at = begin + chunk_start(end - begin, index, of_chunks);
    return std::partition_point(jobs.data(), jobs.data() + jobs.size(),
                                [=](const Job& job) { return job.start + job.cost / 2 < at; });
  };
  return {first_from(chunk), first_from(chunk + 1)};
}

}  // namespace intelgemm
