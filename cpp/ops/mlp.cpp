#include "ops/mlp.h"

namespace intelgemm {

Expert::Expert(MatrixPtr gate, MatrixPtr up, MatrixPtr down, Activation activation)
    : width_(int(gate->oc())),
      activation_(activation),
      first_up_(gate->slabs().size()),
      first_down_(first_up_ + up->slabs().size()),
      matrices_{gate, up, down} {
  for (const MatrixPtr& matrix : matrices_)
    slabs_.insert(slabs_.end(), matrix->slabs().begin(), matrix->slabs().end());
}

// A row of `hidden` is the gate's outputs and then up's.
void Expert::add_first(Phase& phase, const Rows& rows, float* hidden) const {
  const int64_t stride = hidden_floats() * int64_t(sizeof(float));
  phase.take(rows);
  for (size_t i = 0; i < first_down_; ++i) {
    phase.multiply(slabs_[i], {hidden + (i < first_up_ ? 0 : hidden_floats() / 2), stride, Dtype::float32});
  }
}

void Expert::add_second(Phase& phase, const float* hidden, int rows, const Output& out) const {
  const int64_t stride = hidden_floats() * int64_t(sizeof(float));
  phase.take(
      {hidden, stride, rows, width_, Dtype::float32, nullptr, hidden + hidden_floats() / 2, activation_});
  for (size_t i = first_down_; i < slabs_.size(); ++i) phase.multiply(slabs_[i], out);
}

GatedMlp::GatedMlp(std::shared_ptr<Executor> executor, int planes, Expert expert, PlansPtr first,
                   PlansPtr second)
    : Layer(std::move(executor), planes, expert.ic(), {expert.oc()}),
      first_(std::move(first)),
      second_(std::move(second)),
      expert_(std::move(expert)) {}

void GatedMlp::run(const Batch& batch) {
  const int64_t floats = expert_.hidden_floats();
  in_passes(batch.rows, encoded_bytes(ic() + floats / 2) + 4 * floats, [&](int64_t first, int rows) {
    Call call(*executor_);
    float* hidden = call.intermediates(rows * floats);
    expert_.add_first(call.add_phase(first_->for_rows(rows), planes_), input(batch, first, rows), hidden);
    expert_.add_second(call.add_phase(second_->for_rows(rows), planes_), hidden, rows,
                       output(batch, 0, first));
    call.run(successor_, {Lines(this, successor_.used_end()), expert_.slabs(), batch.caller});
  });
}

void GatedMlp::prefetch() {
  Call call(*executor_);
  expert_.add_first(call.add_phase(first_->for_rows(1), planes_), unread_row(),
                    call.intermediates(expert_.hidden_floats()));
  call.prefetch();
}

}  // namespace intelgemm
