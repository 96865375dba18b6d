// down(activation(gate(x)) * up(x)), in two multiplies. The second applies the activation as it
// quantizes its rows, so that needs no stage of its own.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "base/view.h"
#include "ops/op.h"
#include "ops/products.h"

namespace intelgemm {

// What one node holds of a gated MLP. A slab that it lacks has no panels.
struct MlpSlabs {
  Slab gate = {};
  Slab up = {};
  Slab down = {};
  int width;  // gate's and up's oc, and down's ic
  Gating gating;

  // The floats that one row needs between the multiplies: gate's outputs, and then up's.
  int hidden_floats() const { return 2 * int(round_up(width, kPanelWidth)); }
  View gates_in(const View& hidden) const { return hidden.column_range(0, width); }
  View ups_in(const View& hidden) const { return hidden.column_range(hidden_floats() / 2, width); }

  void add_gate_up(Products& products, const View& hidden) const {
    products.times(gate, gates_in(hidden));
    products.times(up, ups_in(hidden));
  }
  Rows rows_for_down(const View& hidden) const {
    return Rows::gated(gates_in(hidden), ups_in(hidden), gating);
  }
};

// The weights of a gated MLP, which may be one expert of many.
class MlpWeights {
 public:
  MlpWeights(MatrixPtr gate, MatrixPtr up, MatrixPtr down, Gating gating);

  int ic() const { return gate_->ic(); }
  int oc() const { return down_->oc(); }
  int hidden_floats() const { return nodes_[0].hidden_floats(); }
  int64_t weights() const { return int64_t(nodes_[0].width) * (2 * ic() + oc()); }
  Encoding down_encoding() const { return Encoding::of(down_->slabs()[0]); }
  // Up to the last node that has some of it.
  const std::vector<MlpSlabs>& nodes() const { return nodes_; }

  // Appends the multiply by gate and up, and returns its result.
  View append_gate_up(Program& program, const Knobs& knobs, Rounding rounding, const Rows& x) const;

 private:
  std::vector<MlpSlabs> nodes_;
  MatrixPtr gate_;
  MatrixPtr up_;
  MatrixPtr down_;
};

class GatedMlp final : public Op {
 public:
  GatedMlp(Rounding rounding, MlpWeights weights, KnobTablePtr gate_up_knobs, KnobTablePtr down_knobs);

  void append(Program& program, const Rows& x, const Output* outs, const Routing& routing) const override;
  int64_t scratch_per_row(const Routing& routing) const override;
  int64_t weights() const override { return weights_.weights(); }
  std::array<Lines, 2> objects() const override { return {Lines(this, this + 1), Lines(weights_.nodes())}; }

 private:
  const KnobTablePtr gate_up_knobs_;
  const KnobTablePtr down_knobs_;
  const MlpWeights weights_;
};

}  // namespace intelgemm
