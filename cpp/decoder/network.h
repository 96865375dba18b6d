// A whole decoder: the embedding, a list of steps, and the output head. step.h has the terms.
#pragma once

#include "decoder/rotary.h"
#include "decoder/step.h"

namespace intelgemm {

struct NetworkParts {
  ConstView embedding;  // its rows go into buffer 0, which the head reads at the end
  Rotary rotary;
  CacheShape cache_shape;
  std::vector<int> buffer_widths;
  std::vector<StepPtr> steps;
  Norm head_norm;
  OpPtr head;
  LightKnobs knobs;
  int pass_rows;  // more rows run in several passes, so that their memory is bounded
};

// The tokens of some sequences, one sequence after the other.
struct Request {
  std::vector<Sequence> sequences;
  std::vector<int32_t> tokens;
  bool all_logits;  // for each token, and not only for each sequence's last
  float* logits;
  int64_t* ns;  // unless null, counters for the time of the embedding, each step and the head
};

class Network {
 public:
  Network(std::shared_ptr<Executor> executor, NetworkParts parts)
      : executor_(std::move(executor)), parts_(std::move(parts)) {}
  ~Network() { executor_->forget(); }
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  const NetworkParts& parts() const { return parts_; }
  std::unique_ptr<Cache> new_cache() const { return std::make_unique<Cache>(executor_, parts_.cache_shape); }

  // `between` is called between passes, and may throw. Returns false if a logit is NaN.
  bool run(const Request& request, void (*between)()) const;

 private:
  // Row i of `logits` gets those of row picks[i].
  void run_pass(const std::vector<Sequence>& sequences, const int32_t* tokens,
                const std::vector<int32_t>& picks, float* logits, int64_t* ns) const;
  void append_embedding(Program& program, const Pass& pass, const int32_t* tokens) const;

  const std::shared_ptr<Executor> executor_;
  const NetworkParts parts_;
};

}  // namespace intelgemm
