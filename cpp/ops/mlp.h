// down(activation(gate(x)) * up(x)), in two multiplies. The second applies the activation as it
// quantizes its rows, so that needs no stage of its own.
#pragma once

#include "ops/op.h"

namespace intelgemm {

// The weights of a gated MLP, which may be one expert of many.
class MlpWeights {
 public:
  MlpWeights(MatrixPtr gate, MatrixPtr up, MatrixPtr down, Activation activation)
      : width_(gate->oc()), activation_(activation), matrices_{gate, up, down} {
    auto add = [this](const MatrixPtr& matrix) {
      slabs_.insert(slabs_.end(), matrix->slabs().begin(), matrix->slabs().end());
      return slabs_.size();
    };
    first_up_ = add(gate);
    first_down_ = add(up);
    add(down);
  }

  int ic() const { return matrices_[0]->ic(); }
  int oc() const { return matrices_[2]->oc(); }
  // The floats that one row needs between the multiplies: gate's outputs, and then up's.
  int64_t hidden_floats() const { return 2 * round_up(width_, kPanelWidth); }
  const std::vector<Slab>& slabs() const { return slabs_; }

  int64_t weights() const { return int64_t(width_) * (2 * ic() + oc()); }

  // Add this MLP's products to the two multiplies. The first returns the rows for the second.
  Rows add_first(Program& program, Multiply& first, const Rows& x) const {
    const View hidden = program.floats(x.count(), int(hidden_floats()));
    const View gate = hidden.column_range(0, width_), up = hidden.column_range(hidden.columns / 2, width_);
    first.take(x);
    for (size_t i = 0; i < first_down_; ++i) first.times(slabs_[i], i < first_up_ ? gate : up);
    return Rows::gated(gate, up, activation_);
  }
  void add_second(Multiply& second, const Rows& hidden, const Output& out) const {
    second.take(hidden);
    for (size_t i = first_down_; i < slabs_.size(); ++i) second.times(slabs_[i], out);
  }

 private:
  int width_;
  Activation activation_;
  std::vector<Slab> slabs_;  // gate's, up's, then down's
  size_t first_up_, first_down_;
  MatrixPtr matrices_[3];
};

class GatedMlp final : public Op {
 public:
  GatedMlp(Rounding rounding, MlpWeights weights, KnobTablePtr first, KnobTablePtr second)
      : Op(rounding, weights.ic(), {weights.oc()}), first_(first), second_(second), weights_(weights) {}

  void append(Program& program, const Rows& x, const Output* outs, const Routing&) const override {
    const size_t nodes = program.team().node_ends.size();
    Multiply& first = Multiply::start(program, first_->for_rows(x.count()), rounding_, 1, 2 * nodes);
    Multiply& second = Multiply::start(program, second_->for_rows(x.count()), rounding_, 1, nodes);
    weights_.add_second(second, weights_.add_first(program, first, x), outs[0]);
    first.append_to(program);
    second.append_to(program);
  }
  int64_t scratch_per_row(const Routing&) const override {
    return encoded_bytes(ic() + weights_.hidden_floats() / 2) + 4 * weights_.hidden_floats();
  }
  int64_t weights() const override { return weights_.weights(); }
  std::array<Lines, 2> objects() const override { return {Lines(this, this + 1), Lines(weights_.slabs())}; }

 private:
  const KnobTablePtr first_, second_;
  const MlpWeights weights_;
};

}  // namespace intelgemm
