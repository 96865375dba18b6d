// Selects the keys that each row's attention will read. A position's score is a weighted sum, over a few
// small heads, of the positive parts of their products with its one key. The highest scores win, and among
// equal ones the earlier position. Its state is those keys.
#pragma once

#include "decoder/formula.h"
#include "decoder/jobs.h"

namespace intelgemm {

struct IndexerSettings {
  int planes;
  Formula queries, key, weights;
  Place out;  // gets the positions as int32, in rising order. A row with fewer positions lists them all
};

// Integers in the order of the floats, and then against that of the positions. Even a NaN has its place.
inline uint64_t rank_of(float score, int position) {
  const auto bits = load<uint32_t>(&score);
  return uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~uint32_t(position);
}

class Indexer final : public Step {
 public:
  explicit Indexer(IndexerSettings settings)
      : settings_(std::move(settings)), format_(settings_.key.size(), 0, false, settings_.planes) {}
  void append(Program& program, Pass& pass) const override {
    const Kernels& kernels = *pass.knobs.kernels;
    const int rows = pass.rows(), heads = settings_.weights.size();
    const size_t step = pass.step;
    append_loop(program, "store", rows, pass.knobs.threads_for(format_.stored_bytes(rows)),
                [this, &pass, &kernels, step](int, int row) {
                  const int position = pass.position_of(row);
                  alignas(kLine) float key[kMaxHeadSize];
                  settings_.key.evaluate(kernels, pass.buffers, row, 0, key);
                  format_.store(kernels, key,
                                pass.sequence_of(row).state_of(step).block(0, position / kBlockKeys),
                                position % kBlockKeys);
                });
    if (pass.longest() <= settings_.out.size) return;  // attention then reads no list

    const int room = int(round_up(pass.longest(), 16 * kBlockKeys));
    pass.most_positions = std::min(pass.most_positions, room);
    const int threads = pass.knobs.threads_for(int64_t(rows) * room / kBlockKeys * format_.block_bytes() *
                                               ceil_div(heads, kAmxRows));
    // With few rows, threads share each one, and a further stage selects. Else a seat's ranks are its own.
    const int parts = std::max(threads / rows, 1);
    const int64_t queries_bytes = format_.queries_bytes(kernels, heads);
    const View shared = program.floats(parts > 1 ? rows : 1, 2 * room);
    const Workspace& workspace = program.workspace();
    program.workspace().reserve_own(queries_bytes + room * int64_t(sizeof(uint64_t)));
    append_loop(program, "index", rows * parts, threads, [=, &pass, &workspace](int seat, int index) {
      const int row = index / parts;
      auto* const ranks =
          reinterpret_cast<uint64_t*>(parts > 1 ? shared.at(row) : workspace.own(seat) + queries_bytes);
      rank(pass, step, row, index % parts, parts, workspace.own(seat), ranks);
      if (parts == 1) select(pass, row, ranks);
    });
    if (parts == 1) return;
    append_loop(program, "select", rows, threads, [this, &pass, shared](int, int row) {
      select(pass, row, reinterpret_cast<uint64_t*>(shared.at(row)));
    });
  }

  std::optional<KeysShape> state_shape() const override {
    return {{1, kMaxPositions, format_.block_bytes()}};
  }

 private:
  // Writes a number for each position in one of `parts` of the row's blocks. The best has the highest.
  void rank(const Pass& pass, size_t step, int row, int part, int parts, uint8_t* own,
            uint64_t* ranks) const {
    const Kernels& kernels = *pass.knobs.kernels;
    const State& keys = pass.sequence_of(row).state_of(step);
    const int heads = settings_.weights.size(), position = pass.position_of(row);
    const int64_t blocks = position / kBlockKeys + 1;
    alignas(kLine) float head[kMaxHeadSize], weights[kMaxBatchQueries], sums[kBlockKeys];
    int positions[kMaxBatchQueries];
    Attend work{};
    format_.start(kernels, work, heads, own);
    settings_.weights.evaluate(kernels, pass.buffers, row, 0, weights);
    for (int i = 0; i < heads; ++i) {
      positions[i] = position;
      settings_.queries.evaluate(kernels, pass.buffers, row, i, head);
      format_.set_query(kernels, work, i, head, 1);
    }
    work.positions = positions;
    work.count = heads;
    work.states = sums;
    work.index_weights = weights;
    ThreadState saved;
    kernels.enter(heads, saved);
    for (int index = int(blocks * part / parts); index < blocks * (part + 1) / parts; ++index) {
      const uint8_t* const block = keys.block(0, index);
      work.ahead = index + 1 < blocks ? int64_t(uintptr_t(keys.block(0, index + 1)) - uintptr_t(block)) : 0;
      std::fill_n(sums, kBlockKeys, 0.0f);
      format_.attend(kernels, work, block, nullptr);
      for (int i = 0, at = index * kBlockKeys; i < kBlockKeys; ++i) ranks[at + i] = rank_of(sums[i], at + i);
    }
    kernels.leave(saved);
  }

  void select(const Pass& pass, int row, uint64_t* ranks) const {
    const int count = pass.position_of(row) + 1, selected = std::min(count, settings_.out.size);
    auto* const out = reinterpret_cast<int32_t*>(pass.at(settings_.out).at(row));
    std::nth_element(ranks, ranks + selected - 1, ranks + count, std::greater());
    std::transform(ranks, ranks + selected, out, [](uint64_t rank) { return int32_t(~rank); });
    std::sort(out, out + selected);
  }

  const IndexerSettings settings_;
  const KeyFormat format_;
};

}  // namespace intelgemm
