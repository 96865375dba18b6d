#include "decoder/indexer.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/sizes.h"
#include "base/view.h"
#include "kernels/kernels.h"
#include "program/program.h"
#include "program/workspace.h"
#include "schedule/knobs.h"

namespace intelgemm {
namespace {

// A *rank* is an integer that is higher for a higher score, and then for an earlier position. Even a NaN has
// its place in that order.
uint64_t rank_of(float score, int position) {
  constexpr uint32_t kSign = 1u << 31;
  const auto bits = load<uint32_t>(&score);
  const uint32_t ordered = bits & kSign ? ~bits : bits | kSign;
  return uint64_t(ordered) << 32 | ~uint32_t(position);
}

int32_t position_in(uint64_t rank) { return int32_t(~rank); }

}  // namespace

Indexer::Indexer(IndexerSettings settings)
    : settings_(std::move(settings)),
      format_(settings_.key.size(), /*value_size=*/0, /*is_latent=*/false, settings_.planes) {}

void Indexer::append(Program& program, Pass& pass) const {
  append_storing(program, pass);
  // While all the keys fit the list, attention does not read it.
  if (pass.longest() > settings_.out.size) append_selecting(program, pass);
}

std::optional<StateShape> Indexer::state_shape() const {
  return StateShape{.heads = 1, .block_bytes = format_.block_bytes()};
}

void Indexer::append_storing(Program& program, const Pass& pass) const {
  auto store_key = [this, &pass, &kernels = *pass.knobs.kernels, step = pass.step](int /*seat*/, int row) {
    alignas(kLine) float key[kMaxHeadSize];
    settings_.key.evaluate(kernels, pass.buffers, row, /*head=*/0, key);
    const int position = pass.position_of(row);
    uint8_t* const block = pass.sequence_of(row).state_of(step).block(/*head=*/0, position / kBlockKeys);
    format_.store(kernels, key, block, position % kBlockKeys);
  };
  const int rows = pass.rows();
  append_loop(program, "store", rows, pass.knobs.threads_for(format_.bytes_touched(rows)), store_key);
}

void Indexer::append_selecting(Program& program, Pass& pass) const {
  // A row's ranks have room to spare, so that the stages last for many tokens.
  const int most_ranks = int(round_up(pass.longest(), 16 * kBlockKeys));
  pass.expire_after(most_ranks);

  const int rows = pass.rows();
  const int64_t key_bytes = int64_t(rows) * most_ranks / kBlockKeys * format_.block_bytes();
  const int threads = pass.knobs.threads_for(key_bytes * ceil_div(heads(), kAmxRows));
  const int parts = std::max(threads / rows, 1);

  const int64_t queries_bytes = format_.queries_bytes(*pass.knobs.kernels, heads());
  const int64_t ranks_bytes = most_ranks * int64_t(sizeof(uint64_t));
  Workspace& workspace = program.workspace();
  workspace.reserve_private(queries_bytes + ranks_bytes);
  const size_t step = pass.step;

  if (parts == 1) {
    auto rank_and_select = [this, &pass, &workspace, step, queries_bytes](int seat, int row) {
      auto* const ranks = reinterpret_cast<uint64_t*>(workspace.private_memory(seat) + queries_bytes);
      rank(pass, step, {.row = row}, workspace.private_memory(seat), ranks);
      select(pass, row, ranks);
    };
    append_loop(program, "index", rows, threads, rank_and_select);
    return;
  }

  // With few rows, several threads rank each one, and a further stage selects.
  const View ranks = program.floats(rows, int(ranks_bytes / kFloatBytes));
  auto rank_part = [this, &pass, &workspace, step, parts, ranks](int seat, int index) {
    const RowPart which = {.row = index / parts, .part = index % parts, .parts = parts};
    rank(pass, step, which, workspace.private_memory(seat), reinterpret_cast<uint64_t*>(ranks.at(which.row)));
  };
  auto select_row = [this, &pass, ranks](int /*seat*/, int row) {
    select(pass, row, reinterpret_cast<uint64_t*>(ranks.at(row)));
  };
  append_loop(program, "index", rows * parts, threads, rank_part);
  append_loop(program, "select", rows, threads, select_row);
}

// Writes ranks[position] for each position of those blocks.
void Indexer::rank(const Pass& pass, size_t step, RowPart which, uint8_t* query_memory,
                   uint64_t* ranks) const {
  const Kernels& kernels = *pass.knobs.kernels;
  const int position = pass.position_of(which.row);
  const int head_count = heads();

  alignas(kLine) float weights[kMaxIndexHeads];
  alignas(kLine) float scores[kBlockKeys];
  int positions[kMaxIndexHeads];
  Attend work = {};
  work.positions = positions;
  work.count = head_count;
  work.states = scores;
  work.index_weights = weights;
  format_.place_queries(kernels, work, head_count, query_memory);
  settings_.weights.evaluate(kernels, pass.buffers, which.row, /*head=*/0, weights);
  for (int head = 0; head < head_count; ++head) {
    alignas(kLine) float query[kMaxHeadSize];
    settings_.queries.evaluate(kernels, pass.buffers, which.row, head, query);
    format_.set_query(kernels, work, head, query, /*factor=*/1);
    positions[head] = position;
  }

  const State& keys = pass.sequence_of(which.row).state_of(step);
  const int64_t blocks = position / kBlockKeys + 1;
  const int first_block = int(blocks * which.part / which.parts);
  const int end_block = int(blocks * (which.part + 1) / which.parts);
  ThreadState saved;
  kernels.enter(head_count, saved);
  for (int index = first_block; index < end_block; ++index) {
    const uint8_t* const block = keys.block(0, index);
    const uint8_t* const next = index + 1 < blocks ? keys.block(0, index + 1) : block;
    work.ahead = int64_t(uintptr_t(next) - uintptr_t(block));
    std::fill_n(scores, kBlockKeys, 0.0f);
    format_.attend(kernels, work, block, /*repacked=*/nullptr);
    const int first = index * kBlockKeys;
    for (int slot = 0; slot < kBlockKeys; ++slot) ranks[first + slot] = rank_of(scores[slot], first + slot);
  }
  kernels.leave(saved);
}

// Lists the positions with the highest ranks, and spoils the order of `ranks`.
void Indexer::select(const Pass& pass, int row, uint64_t* ranks) const {
  const int count = pass.position_of(row) + 1;
  const int selected = std::min(count, settings_.out.size);
  auto* const out = reinterpret_cast<int32_t*>(pass.at(settings_.out).at(row));
  std::nth_element(ranks, ranks + selected - 1, ranks + count, std::greater());
  std::transform(ranks, ranks + selected, out, position_in);
  std::sort(out, out + selected);
}

}  // namespace intelgemm
