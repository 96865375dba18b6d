// A network is a list of *steps*, and a *pass* takes some tokens of some sequences through all of them, in
// one dispatch. Each token is a row. Steps hand rows to each other in numbered *buffers* of floats, which
// all the layers use in turn.
#pragma once

#include <algorithm>
#include <memory>
#include <memory_resource>
#include <optional>
#include <vector>

#include "base/view.h"
#include "decoder/cache.h"
#include "decoder/state.h"

namespace intelgemm {

class AttentionSchedule;
class Program;
class Step;
struct Exchange;
struct LightKnobs;

using StepPtr = std::shared_ptr<const Step>;

// This buffer is the caller's array. It has only the rows whose logits are wanted, and may have none.
constexpr int kLogitsBuffer = 0;

// The rows of a pass that belong to one sequence.
struct Sequence {
  Cache* cache = nullptr;
  int position = 0;  // of its first row, which is the number of tokens in the cache
  int first_row = 0;
  int rows = 0;

  int end_row() const { return first_row + rows; }
  int end_position() const { return position + rows; }
  const State& state_of(size_t step) const { return cache->state_of(step); }
};

// Some columns of a buffer: one or more heads of equal size.
struct Place {
  int buffer = 0;
  int first = 0;  // the first head's first column
  int size = 0;   // of one head
  int heads = 1;
  int stride = 0;  // columns from one head's start to the next

  View in(const View* buffers, int head = 0) const {
    return buffers[buffer].column_range(first + head * stride, size);
  }
};

// Its stages are kept for the next pass with as many rows. So they must read the tokens, and each sequence's
// cache and position, only when they run.
struct Pass {
  const LightKnobs& knobs;
  const std::vector<StepPtr>& steps;
  std::pmr::vector<Sequence> sequences;
  std::pmr::vector<const AttentionSchedule*> schedules;  // layers of the same shape share one
  View* buffers = nullptr;
  int buffer_count = 0;
  const int32_t* tokens = nullptr;
  const int32_t* logit_rows = nullptr;  // the rows whose logits are wanted
  const Exchange* exchange = nullptr;
  int64_t first_batch_row = 0;         // where its rows start in the exchange's arrays
  size_t step = 0;                     // the one that is being appended
  int most_positions = kMaxPositions;  // of a sequence, that the stages fit

  View at(const Place& place, int head = 0) const { return place.in(buffers, head); }
  int rows() const { return sequences.back().end_row(); }

  // The length that the longest sequence will have.
  int longest() const {
    int most = 0;
    for (const Sequence& sequence : sequences) most = std::max(most, sequence.end_position());
    return most;
  }

  // Says that a step's stages must be built again once a sequence is longer than this.
  void expire_after(int positions) { most_positions = std::min(most_positions, positions); }

  const Sequence& sequence_of(int row) const {
    auto ends_before = [row](const Sequence& sequence) { return sequence.end_row() <= row; };
    return *std::partition_point(sequences.begin(), sequences.end(), ends_before);
  }

  int position_of(int row) const {
    const Sequence& sequence = sequence_of(row);
    return sequence.position + row - sequence.first_row;
  }
};

class Step {
 public:
  virtual ~Step() = default;

  // Appends its stages. The floats that it takes from the program last only until those have run.
  virtual void append(Program& program, Pass& pass) const = 0;
  // Each pass has other logits, so the stages of such a step and of those after it are never kept.
  virtual bool writes_logits() const { return false; }
  // Whether its stages depend on the sequences' rows and lengths. They are appended again if they do not fit.
  virtual bool follows_sequences() const { return false; }
  // The shape of what it remembers of a sequence, if anything. Each cache has one such state.
  virtual std::optional<StateShape> state_shape() const { return std::nullopt; }
  // The most memory that a row needs while it runs, beside the buffers.
  virtual int64_t scratch_per_row() const { return 0; }
  // The same for each position of a sequence that has several rows in the pass.
  virtual int64_t scratch_per_position() const { return 0; }
};

}  // namespace intelgemm
