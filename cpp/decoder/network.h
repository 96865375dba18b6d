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

  // One pass. `tokens` are the sequences' rows, and row i of `logits` gets those of row picks[i].
  // Unless `ns` is null, it has a counter for the embedding, each step and the head, to which their times are
  // added.
  void run(const std::vector<Sequence>& sequences, const std::vector<int32_t>& tokens,
           const std::vector<int32_t>& picks, float* logits, int64_t* ns) const;

 private:
  void append_embedding(Program& program, const Pass& pass, const std::vector<int32_t>& tokens) const;

  const std::shared_ptr<Executor> executor_;
  const NetworkParts parts_;
};

}  // namespace intelgemm
