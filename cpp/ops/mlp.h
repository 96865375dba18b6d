// down(activation(gate(x)) * up(x)), in two multiplies. The second applies the activation as it
// quantizes its rows, so that needs no stage of its own.
#pragma once

#include "ops/op.h"

namespace intelgemm {

// What one node holds of a gated MLP. A slab that it lacks has no panels.
struct MlpSlabs {
  Slab gate, up, down;
  int width;
  Gating gating;

  // The floats that one row needs between the multiplies: gate's outputs, and then up's.
  int hidden_floats() const { return 2 * int(round_up(width, kPanelWidth)); }
  View gates_in(const View& hidden) const { return hidden.column_range(0, width); }
  View ups_in(const View& hidden) const { return hidden.column_range(hidden_floats() / 2, width); }

  void add_first(Products& first, const View& hidden) const {
    first.times(gate, gates_in(hidden));
    first.times(up, ups_in(hidden));
  }
  Rows rows_for_second(const View& hidden) const {
    return Rows::gated(gates_in(hidden), ups_in(hidden), gating);
  }
};

// The weights of a gated MLP, which may be one expert of many.
class MlpWeights {
 public:
  MlpWeights(MatrixPtr gate, MatrixPtr up, MatrixPtr down, Gating gating) : matrices_{gate, up, down} {
    auto add = [&](const MatrixPtr& matrix, Slab MlpSlabs::* role) {
      for (const Slab& slab : matrix->slabs()) {
        while (int(nodes_.size()) <= slab.node) nodes_.push_back({{}, {}, {}, gate->oc(), gating});
        nodes_[slab.node].*role = slab;
      }
    };
    add(gate, &MlpSlabs::gate);
    add(up, &MlpSlabs::up);
    add(down, &MlpSlabs::down);
  }

  int ic() const { return matrices_[0]->ic(); }
  int oc() const { return matrices_[2]->oc(); }
  int hidden_floats() const { return nodes_[0].hidden_floats(); }
  int64_t weights() const { return int64_t(nodes_[0].width) * (2 * ic() + oc()); }
  // Up to the last node that has some of it.
  const std::vector<MlpSlabs>& nodes() const { return nodes_; }

  // Appends the multiply by gate and up, and returns its result.
  View append_first(Program& program, const Knobs& knobs, Rounding rounding, const Rows& x) const {
    const View hidden = program.floats(x.count(), hidden_floats());
    Multiply& first = Multiply::start(program, knobs, rounding, 1, 2 * nodes_.size());
    first.products().take(x);
    for (const MlpSlabs& slabs : nodes_) slabs.add_first(first.products(), hidden);
    first.append_to(program);
    return hidden;
  }

 private:
  std::vector<MlpSlabs> nodes_;
  MatrixPtr matrices_[3];
};

class GatedMlp final : public Op {
 public:
  GatedMlp(Rounding rounding, MlpWeights weights, KnobTablePtr first, KnobTablePtr second)
      : Op(rounding, weights.ic(), {weights.oc()}), first_(first), second_(second), weights_(weights) {}

  void append(Program& program, const Rows& x, const Output* outs, const Routing&) const override {
    const View hidden = weights_.append_first(program, first_->for_rows(x.count()), rounding_, x);
    const std::vector<MlpSlabs>& nodes = weights_.nodes();
    Multiply& second = Multiply::start(program, second_->for_rows(x.count()), rounding_, 1, nodes.size());
    second.products().take(nodes[0].rows_for_second(hidden));
    for (const MlpSlabs& slabs : nodes) second.products().times(slabs.down, outs[0]);
    second.append_to(program);
  }
  int64_t scratch_per_row(const Routing&) const override {
    return encoded_bytes(ic() + weights_.hidden_floats() / 2) + 4 * weights_.hidden_floats();
  }
  int64_t weights() const override { return weights_.weights(); }
  std::array<Lines, 2> objects() const override { return {Lines(this, this + 1), Lines(weights_.nodes())}; }

 private:
  const KnobTablePtr first_, second_;
  const MlpWeights weights_;
};

}  // namespace intelgemm
