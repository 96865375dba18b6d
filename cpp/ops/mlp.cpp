#include "ops/mlp.h"

#include <utility>

namespace intelgemm {

MlpWeights::MlpWeights(MatrixPtr gate, MatrixPtr up, MatrixPtr down, Gating gating)
    : gate_(std::move(gate)), up_(std::move(up)), down_(std::move(down)) {
  auto slabs_on = [&](int node) -> MlpSlabs& {
    while (int(nodes_.size()) <= node) nodes_.push_back({.width = gate_->oc(), .gating = gating});
    return nodes_[node];
  };
  for (const Slab& slab : gate_->slabs()) slabs_on(slab.node).gate = slab;
  for (const Slab& slab : up_->slabs()) slabs_on(slab.node).up = slab;
  for (const Slab& slab : down_->slabs()) slabs_on(slab.node).down = slab;
}

View MlpWeights::append_gate_up(Program& program, const Knobs& knobs, Rounding rounding,
                                const Rows& x) const {
  const View hidden = program.floats(x.count(), hidden_floats());
  Multiply& multiply = Multiply::start(program, knobs, rounding, /*takes=*/1, /*slabs=*/2 * nodes_.size());
  multiply.products().take(x);
  for (const MlpSlabs& slabs : nodes_) slabs.add_gate_up(multiply.products(), hidden);
  multiply.append_to(program);
  return hidden;
}

GatedMlp::GatedMlp(Rounding rounding, MlpWeights weights, KnobTablePtr gate_up_knobs, KnobTablePtr down_knobs)
    : Op(rounding, weights.ic(), {weights.oc()}),
      gate_up_knobs_(std::move(gate_up_knobs)),
      down_knobs_(std::move(down_knobs)),
      weights_(std::move(weights)) {}

void GatedMlp::append(Program& program, const Rows& x, const Output* outs, const Routing&) const {
  const View hidden = weights_.append_gate_up(program, gate_up_knobs_->for_rows(x.count()), rounding_, x);
  const std::vector<MlpSlabs>& nodes = weights_.nodes();
  const Knobs& knobs = down_knobs_->for_rows(x.count());
  Multiply& down = Multiply::start(program, knobs, rounding_, /*takes=*/1, /*slabs=*/nodes.size());
  down.products().take(nodes[0].rows_for_down(hidden));
  for (const MlpSlabs& slabs : nodes) down.products().times(slabs.down, outs[0]);
  down.append_to(program);
}

int64_t GatedMlp::scratch_per_row(const Routing&) const {
  return encoded_bytes(ic() + weights_.hidden_floats() / 2) + kFloatBytes * weights_.hidden_floats();
}

}  // namespace intelgemm
