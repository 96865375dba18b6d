// One or more matrices applied to the same rows, in one phase.
#pragma once

#include "ops/layer.h"

namespace intelgemm {

class Linear final : public Layer {
 public:
  Linear(std::shared_ptr<Executor> executor, int planes, std::vector<MatrixPtr> matrices, PlansPtr plans);
  ~Linear() override { executor_->forget(); }
  void run(const Batch& batch) override;
  void prefetch() override;

 private:
  struct Part {
    Slab slab;
    int output;
  };
  template <class OutputOf>
  void describe(Call& call, const Rows& rows, OutputOf&& output_of) const;

  const PlansPtr plans_;
  std::vector<Part> parts_;
  Successor successor_;
  const std::vector<MatrixPtr> matrices_;
};

}  // namespace intelgemm
