// A layer is an op that can be called alone: each call is a program of just that op.
#pragma once

#include "ops/op.h"
#include "program/executor.h"

namespace intelgemm {

// Rows of any alignment. The outputs overlap nothing.
struct Batch {
  const void* x;
  Dtype dtype;
  int64_t rows;
  void* const* outputs;
  Dtype out_dtype;
  Routing routing = {};
  Lines callable = {};                     // the object through which the layer was called
  void (*between_passes)() = nullptr;      // it may throw, which ends the call
  const float* scales = nullptr;           // for rows of int8
  int64_t x_stride = -1, out_stride = -1;  // in elements, or -1 where the rows are contiguous
};

class Layer : Uncopyable {
 public:
  static constexpr int kMaxOutputs = 64;

  Layer(ExecutorPtr executor, OpPtr op) : executor_(std::move(executor)), op_(std::move(op)) {}
  ~Layer() { executor_->forget(); }

  const Op& op() const { return *op_; }
  // Throws as Op::check does, before anything is written.
  // A large batch runs in passes over equal parts of its rows, which bounds its memory and lets Ctrl-C in.
  void run(const Batch& batch) {
    constexpr int64_t kMaxRows = 1024, kUsualScratch = 128 << 20, kProductsOfAThread = int64_t{1} << 34;
    op_->check(batch.routing, batch.rows);
    if (batch.dtype == Dtype::int8 && op_->ic() == kMaxIc)  // 128 * 128 * ic would not fit an int32
      throw std::invalid_argument("rows of int8 need an ic below " + std::to_string(kMaxIc));
    const int64_t rows = batch.rows;
    int64_t each = rows;
    if (rows > kMaxDecodeRows) {
      // Each pass reads the weights again, so many weights are worth more scratch.
      const int64_t scratch = std::max(kUsualScratch, op_->weights() / 4);
      const int64_t products = kProductsOfAThread * executor_->config().node_ends.back();
      const int64_t fitting = scratch / op_->scratch_per_row(batch.routing);
      const auto timely = op_->takes_routing() ? kMaxRows : std::max<int64_t>(products / op_->weights(), 256);
      each = ceil_div(rows, ceil_div(rows, std::clamp<int64_t>(std::min(fitting, timely), 1, kMaxRows)));
    }
    for (int64_t first = 0; first < rows; first += each) {
      if (first > 0 && batch.between_passes) batch.between_passes();
      run_pass(batch, first, int(std::min(each, rows - first)));
    }
  }

  // Has idle workers load the weights that a call starts with, as far as those are known.
  // The program is that of one row with no routed expert.
  void prefetch() {
    Dispatch dispatch(*executor_);
    Program& program = dispatch.program();
    Output outs[kMaxOutputs];
    for (int i = 0; i < op_->outputs(); ++i) outs[i] = program.floats(1, op_->oc(i));
    op_->append(program, Rows{program.floats(1, op_->ic()).read_only()}, outs, {});
    dispatch.load_ahead();
  }

 private:
  void run_pass(const Batch& batch, int64_t first, int rows) {
    const Op& op = *op_;
    auto view = [&](auto* data, int columns, int64_t elements, Dtype dtype) {
      const int64_t stride = (elements < 0 ? columns : elements) * size_of(dtype);
      return BasicView<std::remove_pointer_t<decltype(data)>>{data + first * stride, stride, rows, columns,
                                                              dtype};
    };
    // Not an array of Output, whose constructors would clear all of it in every call.
    std::aligned_storage_t<sizeof(Output) * kMaxOutputs, alignof(Output)> room;
    Output* const outs = reinterpret_cast<Output*>(&room);
    for (int i = 0; i < op.outputs(); ++i)
      new (outs + i)
          Output(view(static_cast<uint8_t*>(batch.outputs[i]), op.oc(i), batch.out_stride, batch.out_dtype));
    const Rows x(view(static_cast<const uint8_t*>(batch.x), op.ic(), batch.x_stride, batch.dtype),
                 batch.scales ? batch.scales + first : nullptr);
    const Routing& all = batch.routing;
    const Routing routing{all.ids + first * all.top_k, all.weights + first * all.top_k, all.top_k};

    Dispatch dispatch(*executor_);
    op.append(dispatch.program(), x, outs, routing);
    const auto [object, lists] = op.objects();
    dispatch.run(prediction_, {Lines(this, &prediction_.many_spans), object, lists, batch.callable},
                 op.starts_with_fixed_weights());
  }

  const ExecutorPtr executor_;
  const OpPtr op_;
  Prediction prediction_;
};
using LayerPtr = std::shared_ptr<Layer>;

}  // namespace intelgemm
