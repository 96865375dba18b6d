// down(activation(gate(x)) * up(x)) in two phases. The activation is part of quantizing the second
// phase's rows, so it needs no stage of its own.
#pragma once

#include "ops/layer.h"

namespace intelgemm {

// The weights of a gated MLP, which may be one expert of many.
class Expert {
 public:
  Expert(MatrixPtr gate, MatrixPtr up, MatrixPtr down, Activation activation);

  int64_t ic() const { return matrices_[0]->ic(); }
  int64_t oc() const { return matrices_[2]->oc(); }
  // Floats that one row needs between the phases.
  int64_t hidden_floats() const { return 2 * round_up(width_, kPanelWidth); }

  Lines slabs() const { return Lines(slabs_); }

  void add_first(Phase& phase, const Rows& rows, float* hidden) const;
  void add_second(Phase& phase, const float* hidden, int rows, const Output& out) const;

 private:
  int width_;
  Activation activation_;
  std::vector<Slab> slabs_;  // gate's, up's, then down's
  size_t first_up_, first_down_;
  MatrixPtr matrices_[3];
};

class GatedMlp final : public Layer {
 public:
  GatedMlp(std::shared_ptr<Executor> executor, int planes, Expert expert, PlansPtr first, PlansPtr second);
  ~GatedMlp() override { executor_->forget(); }
  void run(const Batch& batch) override;
  void prefetch() override;

 private:
  const PlansPtr first_, second_;
  const Expert expert_;
  Successor successor_;
};

}  // namespace intelgemm
