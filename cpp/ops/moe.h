// A mixture of experts in one dispatch. Rows are grouped by expert, so each expert's weights are read
// once, and all the active experts form the same two phases, so any routing is balanced.
#pragma once

#include "ops/mlp.h"

namespace intelgemm {

class Moe final : public Layer {
 public:
  // The shared expert, if there is one, comes last. `first[i]` and `second[i]` are the plans for
  // 2^i active experts, and the last ones for any more.
  Moe(std::shared_ptr<Executor> executor, int planes, std::vector<Expert> experts, bool has_shared,
      std::vector<PlansPtr> first, std::vector<PlansPtr> second);
  ~Moe() override { executor_->forget(); }

  // Throws std::invalid_argument for an id out of range, before anything is written.
  void run(const Batch& batch) override;
  // Only the shared expert is known before the routing.
  void prefetch() override;

 private:
  void run_pass(const Batch& batch, int64_t first, int rows);

  const std::vector<Expert> experts_;
  const bool has_shared_;
  const int routed_;
  int64_t hidden_floats_ = 0;  // of the widest routed expert
  const std::vector<PlansPtr> first_, second_;
  Successor successor_;
};

}  // namespace intelgemm
