#include "decoder/indexer.h"

#include <algorithm>
#include <utility>

#include "base/sizes.h"
#include "base/view.h"
#include "kernels/kernels.h"
#include "program/program.h"
#include "program/workspace.h"
#include "schedule/knobs.h"

namespace intelgemm {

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
  workspace.reserve_private(queries_bytes + 2 * ranks_bytes);
  auto seats_ranks = [&workspace, queries_bytes](int seat) {
    return reinterpret_cast<uint64_t*>(workspace.private_memory(seat) + queries_bytes);
  };
  const size_t step = pass.step;

  auto selection_of = [this, &pass, parts](int row, void* ranks) {
    const int count = pass.position_of(row) + 1;
    return Selection{.ranks = static_cast<uint64_t*>(ranks),
                     .count = count,
                     .wanted = std::min(count, settings_.out.size),
                     .parts = parts};
  };
  auto list_of = [this, &pass](int row) {
    return reinterpret_cast<int32_t*>(pass.at(settings_.out).at(row));
  };

  if (parts == 1) {
    auto rank_and_select = [=, &pass, &workspace](int seat, int row) {
      const Selection selection = selection_of(row, seats_ranks(seat));
      rank(pass, step, row, selection, /*part=*/0, workspace.private_memory(seat));
      selection.select(selection.ranks + most_ranks, list_of(row));
    };
    append_loop(program, "index", rows, threads, rank_and_select);
    return;
  }

  // With few rows, several threads rank each one, and then sift out its candidates.
  const View ranks = program.floats(rows, int(ranks_bytes / kFloatBytes));
  const View sifted = program.floats(rows, int(ranks_bytes / kFloatBytes));
  auto rank_part = [=, &pass, &workspace](int seat, int index) {
    const int row = index / parts;
    rank(pass, step, row, selection_of(row, ranks.at(row)), index % parts, workspace.private_memory(seat));
  };
  auto sift_part = [=](int /*seat*/, int index) {
    const int row = index / parts;
    selection_of(row, ranks.at(row)).sift(index % parts, reinterpret_cast<uint64_t*>(sifted.at(row)));
  };
  auto select_row = [=](int seat, int row) {
    const auto* const candidates = reinterpret_cast<const uint64_t*>(sifted.at(row));
    selection_of(row, ranks.at(row)).select_sifted(candidates, seats_ranks(seat), list_of(row));
  };
  append_loop(program, "index", rows * parts, threads, rank_part);
  append_loop(program, "sift", rows * parts, threads, sift_part);
  append_loop(program, "select", rows, threads, select_row);
}

// Writes the ranks of one part of a row's selection.
void Indexer::rank(const Pass& pass, size_t step, int row, const Selection& selection, int part,
                   uint8_t* query_memory) const {
  const Kernels& kernels = *pass.knobs.kernels;
  const int position = pass.position_of(row);
  const int head_count = heads();

  alignas(kLine) float weights[kMaxIndexHeads];
  alignas(kLine) float scores[kBlockKeys];
  int positions[kMaxIndexHeads];
  Attend work = {};
  work.positions = positions;
  work.count = head_count;
  work.window = kMaxPositions;
  work.states = scores;
  work.index_weights = weights;
  format_.place_queries(kernels, work, head_count, query_memory);
  settings_.weights.evaluate(kernels, pass.buffers, row, /*head=*/0, weights);
  for (int head = 0; head < head_count; ++head) {
    alignas(kLine) float query[kMaxHeadSize];
    settings_.queries.evaluate(kernels, pass.buffers, row, head, query);
    format_.set_query(kernels, work, head, query, /*factor=*/1);
    positions[head] = position;
  }

  const State& keys = pass.sequence_of(row).state_of(step);
  const auto [begin, end] = selection.range_of(part);
  ThreadState saved;
  kernels.enter(head_count, saved);
  for (int first = begin; first < end; first += kBlockKeys) {
    const uint8_t* const block = keys.block(0, first / kBlockKeys);
    const uint8_t* const next =
        first + kBlockKeys <= position ? keys.block(0, first / kBlockKeys + 1) : block;
    work.first_key = first;
    work.ahead = int64_t(uintptr_t(next) - uintptr_t(block));
    std::fill_n(scores, kBlockKeys, 0.0f);
    format_.attend(kernels, work, block, /*repacked=*/nullptr);
    for (int slot = 0; slot < kBlockKeys; ++slot)
      selection.ranks[first + slot] = rank_of(scores[slot], first + slot);
  }
  kernels.leave(saved);
}

}  // namespace intelgemm
