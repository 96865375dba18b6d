#include "decoder/multiplies.h"

#include <memory_resource>
#include <utility>

#include "ops/matrix.h"
#include "ops/multiply.h"
#include "ops/products.h"
#include "program/program.h"
#include "schedule/knobs.h"

namespace intelgemm {

OpStep::OpStep(OpPtr op, const Formula& input, std::vector<Place> outputs, bool adds)
    : op_(std::move(op)), input_(input), outputs_(std::move(outputs)), adds_(adds) {}

void OpStep::append(Program& program, Pass& pass) const {
  std::pmr::vector<Output> outputs(program.memory());
  outputs.reserve(outputs_.size());
  for (const Place& place : outputs_) outputs.emplace_back(pass.at(place), adds_);
  const Rows all_rows = input_.in(pass);
  const Rows x = writes_logits() ? all_rows.picked(pass.logit_rows, outputs[0].rows) : all_rows;
  if (x.count() > 0) op_->append(program, x, outputs.data(), Routing());
}

bool OpStep::writes_logits() const { return outputs_[0].buffer == kLogitsBuffer; }

int64_t OpStep::scratch_per_row() const { return op_->scratch_per_row(Routing()); }

Headwise::Headwise(Rounding rounding, std::vector<MatrixPtr> matrices, KnobTablePtr knobs,
                   std::vector<float> factors, Place input, Place output)
    : rounding_(rounding),
      matrices_(std::move(matrices)),
      knobs_(std::move(knobs)),
      factors_(std::move(factors)),
      input_(input),
      output_(output) {
  for (const MatrixPtr& matrix : matrices_) slabs_.push_back(matrix->slabs().at(0));
}

void Headwise::append(Program& program, Pass& pass) const {
  const size_t heads = slabs_.size();
  Multiply& multiply = Multiply::start(program, knobs_->for_rows(pass.rows()), rounding_, heads, heads);
  for (int head = 0; head < input_.heads; ++head) {
    multiply.products().take(input_of(pass, head));
    multiply.products().times(slabs_[head], pass.at(output_, head));
  }
  multiply.append_to(program);
}

Rows Headwise::input_of(const Pass& pass, int head) const {
  const View x = pass.at(input_, head);
  if (factors_.empty()) return Rows(x.read_only());
  return Rows::scaled(x, &factors_[head * x.columns]);
}

}  // namespace intelgemm
