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

class Layer {
 public:
  static constexpr int kMaxOutputs = 64;

  Layer(std::shared_ptr<Executor> executor, OpPtr op) : executor_(std::move(executor)), op_(std::move(op)) {}
  ~Layer() { executor_->forget(); }
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;

  const Op& op() const { return *op_; }
  // Throws as Op::check does, before anything is written.
  void run(const Batch& batch);
  // Has idle workers load the weights that a call starts with, as far as those are known.
  void prefetch();

 private:
  void run_pass(const Batch& batch, int64_t first, int rows);

  const std::shared_ptr<Executor> executor_;
  const OpPtr op_;
  Prediction prediction_;
};

}  // namespace intelgemm
