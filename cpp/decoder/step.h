// A network is a list of *steps*, and a *pass* takes some tokens of some sequences through all of them, in
// one dispatch. Each token is a row. Steps hand rows to each other in numbered *buffers* of floats, which
// all the layers use in turn.
#pragma once

#include "decoder/cache.h"
#include "ops/op.h"

namespace intelgemm {

// The rows of a pass that belong to one sequence.
struct Sequence {
  Cache* cache;
  int position;  // of its first row, which is the number of tokens in the cache
  int first_row, rows;
};

// Some columns of a buffer.
struct Place {
  int buffer, first, columns;
};

class AttentionJobs;

struct Pass {
  const LightKnobs& knobs;
  const CacheShape& cache_shape;
  const std::vector<Sequence>& sequences;
  std::vector<View> buffers = {};
  View turns = {};                                    // for each row, the cosines and sines of its position
  std::vector<const AttentionJobs*> known_jobs = {};  // which layers with the same window share

  View at(const Place& place) const {
    return buffers[size_t(place.buffer)].column_range(place.first, place.columns);
  }
};

class Step {
 public:
  virtual ~Step() = default;
  // The floats that it takes from the program are its own only until its stages have run.
  virtual void append(Program& program, Pass& pass) const = 0;
};

using StepPtr = std::shared_ptr<const Step>;

// An op on rows that may be normed first. With `adds`, its result is added to the residual in its output.
class OpStep final : public Step {
 public:
  OpStep(OpPtr op, Place input, Norm norm, std::vector<Place> outputs, bool adds)
      : op_(std::move(op)),
        input_(input),
        norm_(std::move(norm)),
        outputs_(std::move(outputs)),
        adds_(adds) {}

  void append(Program& program, Pass& pass) const override {
    std::pmr::vector<Output> outs(program.memory());
    outs.reserve(outputs_.size());
    for (const Place& place : outputs_) outs.emplace_back(pass.at(place), adds_);
    op_->append(program, Rows::normed(pass.at(input_), norm_), outs.data(), {});
  }

 private:
  const OpPtr op_;
  const Place input_;
  const Norm norm_;
  const std::vector<Place> outputs_;
  const bool adds_;
};

}  // namespace intelgemm
