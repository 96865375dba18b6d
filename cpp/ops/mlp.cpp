#include "ops/mlp.h"

namespace intelgemm {

MlpWeights::MlpWeights(MatrixPtr gate, MatrixPtr up, MatrixPtr down, Activation activation)
    : width_(gate->oc()),
      activation_(activation),
      first_up_(gate->slabs().size()),
      first_down_(first_up_ + up->slabs().size()),
      matrices_{gate, up, down} {
  for (const MatrixPtr& matrix : matrices_)
    slabs_.insert(slabs_.end(), matrix->slabs().begin(), matrix->slabs().end());
}

Rows MlpWeights::add_first(Program& program, Multiply& first, const Rows& x) const {
  const View hidden = program.floats(x.count(), int(hidden_floats()));
  const View gate = hidden.column_range(0, width_), up = hidden.column_range(hidden.columns / 2, width_);
  first.take(x);
  for (size_t i = 0; i < first_down_; ++i) first.times(slabs_[i], i < first_up_ ? gate : up);
  return Rows::gated(gate, up, activation_);
}

void MlpWeights::add_second(Multiply& second, const Rows& hidden, const Output& out) const {
  second.take(hidden);
  for (size_t i = first_down_; i < slabs_.size(); ++i) second.times(slabs_[i], out);
}

GatedMlp::GatedMlp(int planes, MlpWeights weights, KnobTablePtr first, KnobTablePtr second)
    : Op(planes, weights.ic(), {weights.oc()}),
      first_(std::move(first)),
      second_(std::move(second)),
      weights_(std::move(weights)) {}

void GatedMlp::append(Program& program, const Rows& x, const Output* outs, const Routing&) const {
  const size_t nodes = program.team().node_ends.size();
  Multiply& first = Multiply::start(program, first_->for_rows(x.count()), planes_, 1, 2 * nodes);
  Multiply& second = Multiply::start(program, second_->for_rows(x.count()), planes_, 1, nodes);
  weights_.add_second(second, weights_.add_first(program, first, x), outs[0]);
  first.append_to(program);
  second.append_to(program);
}

}  // namespace intelgemm
