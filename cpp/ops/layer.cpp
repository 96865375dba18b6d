#include "ops/layer.h"

#include <algorithm>
#include <new>
#include <stdexcept>
#include <string>

namespace intelgemm {
namespace {

constexpr int64_t kMaxPassRows = 1024;
constexpr int64_t kUsualScratchBytes = 128 << 20;
// A pass is kept to about this many multiplications on each thread, unless it would then have too few rows.
constexpr int64_t kProductsOfAThread = int64_t{1} << 34;
constexpr int64_t kFewestTimelyRows = 256;

// Some rows of an array of the caller's. `stride` is as in Batch.
template <class Byte>
BasicView<Byte> view_of(Byte* data, Dtype dtype, int columns, int64_t stride, int64_t first_row, int rows) {
  const int64_t stride_bytes = (stride < 0 ? columns : stride) * size_of(dtype);
  return {.data = data + first_row * stride_bytes,
          .stride = stride_bytes,
          .rows = rows,
          .columns = columns,
          .dtype = dtype};
}

}  // namespace

Layer::~Layer() { executor_->forget(); }

void Layer::run(const Batch& batch) {
  op_->check(batch.routing, batch.rows);
  if (batch.dtype == Dtype::int8 && op_->ic() == kMaxIc)  // 128 * 128 * ic would not fit an int32
    throw std::invalid_argument("rows of int8 need an ic below " + std::to_string(kMaxIc));
  const int64_t pass_rows = batch.rows <= kMaxDecodeRows ? batch.rows : rows_per_pass(batch);
  for (int64_t first = 0; first < batch.rows; first += pass_rows) {
    if (first > 0 && batch.between_passes) batch.between_passes();
    run_pass(batch, first, int(std::min(pass_rows, batch.rows - first)));
  }
}

int64_t Layer::rows_per_pass(const Batch& batch) const {
  // Each pass reads the weights again, so many weights are worth more scratch.
  const int64_t scratch_bytes = std::max(kUsualScratchBytes, op_->weights() / 4);
  int64_t most_rows = scratch_bytes / op_->scratch_per_row(batch.routing);
  if (!op_->takes_routing()) {
    const int64_t products = kProductsOfAThread * executor_->config().node_ends.back();
    most_rows = std::min(most_rows, std::max(products / op_->weights(), kFewestTimelyRows));
  }
  const int64_t passes = ceil_div(batch.rows, std::clamp<int64_t>(most_rows, 1, kMaxPassRows));
  return ceil_div(batch.rows, passes);
}

void Layer::run_pass(const Batch& batch, int64_t first, int rows) {
  const Op& op = *op_;
  // Not an array of Output, whose constructors would clear all of it in every call.
  alignas(Output) uint8_t room[kMaxOutputs * sizeof(Output)];
  Output* const outs = reinterpret_cast<Output*>(room);
  for (int i = 0; i < op.outputs(); ++i) {
    auto* const data = static_cast<uint8_t*>(batch.outputs[i]);
    new (outs + i) Output(view_of(data, batch.out_dtype, op.oc(i), batch.out_stride, first, rows));
  }
  const Rows x(
      view_of(static_cast<const uint8_t*>(batch.x), batch.dtype, op.ic(), batch.x_stride, first, rows),
      batch.scales ? batch.scales + first : nullptr);

  Dispatch dispatch(*executor_);
  op.append(dispatch.program(), x, outs, batch.routing.from_row(first));
  const auto [op_lines, list_lines] = op.objects();
  const CallObjects objects = {Lines(this, &prediction_.many_spans), op_lines, list_lines, batch.callable};
  dispatch.run(prediction_, objects, op.starts_with_fixed_weights());
}

// The program is that of one row with no routed expert.
void Layer::prefetch() {
  Dispatch dispatch(*executor_);
  Program& program = dispatch.program();
  Output outs[kMaxOutputs];
  for (int i = 0; i < op_->outputs(); ++i) outs[i] = program.floats(1, op_->oc(i));
  op_->append(program, Rows(program.floats(1, op_->ic()).read_only()), outs, Routing());
  dispatch.load_ahead();
}

}  // namespace intelgemm
