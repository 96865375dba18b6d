#include "decoder/multiplies.h"

namespace intelgemm {

void OpStep::append(Program& program, Pass& pass) const {
  std::pmr::vector<Output> outs(program.memory());
  outs.reserve(outputs_.size());
  for (const Place& place : outputs_) outs.emplace_back(pass.at(place), adds_);
  op_->append(program, input_.in(pass), outs.data(), {});
}

void OutputHead::append(Program& program, Pass& pass) const {
  const Output out(pass.buffers[kLogitsBuffer]);
  if (out.rows > 0) op_->append(program, input_.in(pass).picked(pass.picks.data(), out.rows), &out, {});
}

Headwise::Headwise(int planes, std::vector<MatrixPtr> matrices, KnobTablePtr knobs,
                   std::vector<float> factors, Place input, Place output)
    : planes_(planes),
      matrices_(std::move(matrices)),
      knobs_(std::move(knobs)),
      factors_(std::move(factors)),
      input_(input),
      output_(output) {
  for (const MatrixPtr& matrix : matrices_) slabs_.push_back(matrix->slabs().at(0));
}

void Headwise::append(Program& program, Pass& pass) const {
  Multiply& multiply =
      Multiply::start(program, knobs_->for_rows(pass.rows()), planes_, slabs_.size(), slabs_.size());
  for (int head = 0; head < input_.heads; ++head) {
    const View x = pass.at(input_, head);
    multiply.take(factors_.empty() ? Rows(x.read_only())
                                   : Rows::scaled(x, factors_.data() + head * x.columns));
    multiply.times(slabs_[size_t(head)], pass.at(output_, head));
  }
  multiply.append_to(program);
}

}  // namespace intelgemm
