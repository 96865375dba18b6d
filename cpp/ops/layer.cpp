#include "ops/layer.h"

namespace intelgemm {

// A large batch runs in passes over equal parts of its rows, so that its memory stays bounded.
void Layer::run(const Batch& batch) {
  constexpr int64_t kMaxRows = 1024, kMaxScratch = 128 << 20;
  op_->check(batch.routing, batch.rows);
  const int64_t rows = batch.rows, scratch = op_->scratch_per_row(batch.routing);
  int64_t each = rows;
  if (rows > kMaxRows || rows * scratch > kMaxScratch)
    each = ceil_div(rows, ceil_div(rows, std::clamp<int64_t>(kMaxScratch / scratch, 1, kMaxRows)));
  for (int64_t first = 0; first < rows; first += each)
    run_pass(batch, first, int(std::min(each, rows - first)));
}

void Layer::run_pass(const Batch& batch, int64_t first, int rows) {
  const Op& op = *op_;
  auto view = [&](auto* data, int columns) {
    const int64_t stride = int64_t(columns) * size_of(batch.dtype);
    return BasicView<std::remove_pointer_t<decltype(data)>>{data + first * stride, stride, rows, columns,
                                                            batch.dtype};
  };
  Output outs[kMaxOutputs];
  for (int i = 0; i < op.outputs(); ++i) outs[i] = view(static_cast<uint8_t*>(batch.outputs[i]), op.oc(i));
  const Routing& all = batch.routing;
  const Routing routing{all.ids + first * all.top_k, all.weights + first * all.top_k, all.top_k};

  Dispatch dispatch(*executor_);
  op.append(dispatch.program(), Rows{view(static_cast<const uint8_t*>(batch.x), op.ic())}, outs, routing);
  const auto [object, lists] = op.objects();
  dispatch.run(prediction_, {Lines(this, prediction_.usual_end()), object, lists, batch.callable},
               !op.takes_routing());
}

// The program is that of one row with no routed expert.
void Layer::prefetch() {
  Dispatch dispatch(*executor_);
  Program& program = dispatch.program();
  Output outs[kMaxOutputs];
  for (int i = 0; i < op_->outputs(); ++i) outs[i] = program.floats(1, op_->oc(i));
  op_->append(program, Rows{program.floats(1, op_->ic()).read_only()}, outs, {});
  dispatch.load_ahead();
}

}  // namespace intelgemm
