// A network is a list of *steps*, and a *pass* takes some tokens of some sequences through all of them, in
// one dispatch. Each token is a row. Steps hand rows to each other in numbered *buffers* of floats, which
// all the layers use in turn.
#pragma once

#include "decoder/state.h"
#include "ops/op.h"

namespace intelgemm {

// This buffer is the caller's array. It has only the rows whose logits are wanted, and may have none.
constexpr int kLogitsBuffer = 0;

// The rows of a pass that belong to one sequence.
struct Sequence {
  Cache* cache;
  int position;  // of its first row, which is the number of tokens in the cache
  int first_row, rows;
  const State& state_of(size_t step) const { return cache->state_of(step); }
};

// Some columns of a buffer: one or more heads, whose starts are `stride` columns apart.
struct Place {
  int buffer, first, size;
  int heads = 1, stride = 0;

  View in(const View* buffers, int head = 0) const {
    return buffers[buffer].column_range(first + head * stride, size);
  }
};

class AttentionJobs;
class Step;
using StepPtr = std::shared_ptr<const Step>;

// Its stages are kept for the next pass if they fit that too. So they must read the tokens, and each
// sequence's cache and position, only when they run.
struct Pass {
  const LightKnobs& knobs;
  const std::vector<StepPtr>& steps;
  std::pmr::vector<Sequence> sequences;
  std::pmr::vector<const AttentionJobs*> known_jobs;  // which layers of the same shape share
  View* buffers;
  int buffer_count;
  const int32_t* tokens = nullptr;
  const int32_t* picks = nullptr;      // the rows whose logits are wanted
  size_t step = 0;                     // the one that is being appended
  int most_positions = kMaxPositions;  // of a sequence, that the stages fit

  View at(const Place& place, int head = 0) const { return place.in(buffers, head); }
  int rows() const { return sequences.back().first_row + sequences.back().rows; }
  // The length that the longest sequence will have.
  int longest() const {
    int most = 0;
    for (const Sequence& each : sequences) most = std::max(most, each.position + each.rows);
    return most;
  }
  const Sequence& sequence_of(int row) const {
    return *std::partition_point(sequences.begin(), sequences.end(),
                                 [=](const Sequence& each) { return each.first_row + each.rows <= row; });
  }
  int position_of(int row) const {
    const Sequence& sequence = sequence_of(row);
    return sequence.position + row - sequence.first_row;
  }
};

class Step {
 public:
  virtual ~Step() = default;
  // The floats that it takes from the program are its own only until its stages have run.
  virtual void append(Program& program, Pass& pass) const = 0;
  // Each pass has other logits, so this step and those after it are never kept.
  virtual bool writes_logits() const { return false; }
  // Of what it remembers of a sequence, if anything. Each cache has one such state.
  virtual std::optional<KeysShape> state_shape() const { return {}; }
  // The most memory that a row needs while it runs, beside the buffers.
  virtual int64_t scratch_per_row() const { return 0; }
  // The same for each position of a sequence that has several rows in the pass.
  virtual int64_t scratch_per_position() const { return 0; }
};

}  // namespace intelgemm
