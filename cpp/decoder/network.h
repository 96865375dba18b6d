// A whole decoder, as a list of steps. step.h has the terms.
#pragma once

#include "decoder/sampler.h"
#include "decoder/step.h"

namespace intelgemm {

struct NetworkParts {
  std::vector<int> buffer_widths;
  std::vector<StepPtr> steps;
  LightKnobs knobs;
  int pass_rows;  // more rows run in several passes, so that their memory is bounded
};

// The tokens that follow those which a cache holds.
struct Continuation {
  Cache* cache;
  std::vector<int32_t> tokens;
  int wanted;  // the logits of so many of the last ones
};

struct Request {
  std::vector<Continuation> sequences;
  float* logits = nullptr;
  int64_t* ns = nullptr;       // unless null, a counter for the time of each step
  Profile* profile = nullptr;  // unless null, it gets the stages of the last pass
};

class Network {
 public:
  Network(std::shared_ptr<Executor> executor, NetworkParts parts);
  ~Network() { executor_->forget(); }
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  int vocabulary() const { return parts_.buffer_widths[kLogitsBuffer]; }
  std::unique_ptr<Cache> new_cache() const;
  Sampler new_sampler(const SamplerSettings& settings) const {
    return {executor_, parts_.knobs, vocabulary(), settings};
  }

  // The most memory that a request adds, beside its logits.
  int64_t missing_bytes(const Request& request) const;
  // `between` is called between passes, and may throw. It stops after a pass in which some logits are not
  // finite, and returns the indices of their sequences.
  std::vector<size_t> run(const Request& request, void (*between)()) const;

 private:
  // Row i of `logits` gets those of row picks[i], and are_bad[i] is set unless they are all finite.
  void run_pass(const std::vector<Sequence>& sequences, const int32_t* tokens,
                const std::vector<int32_t>& picks, float* logits, std::atomic<bool>* are_bad,
                const Request& request) const;
  Pass& start_pass(Program& program, const std::vector<Sequence>& sequences) const;
  void append_steps(Program& program, Pass& pass, size_t first, size_t end) const;

  const std::shared_ptr<Executor> executor_;
  const NetworkParts parts_;
  const uint64_t identity_;
  size_t kept_steps_ = 0;
  int64_t row_bytes_ = 0;  // of buffers and scratch
  int64_t position_bytes_ = 0;
  mutable std::atomic<int> most_rows_{0};  // of any pass so far, for which the team has that memory already
};

}  // namespace intelgemm
