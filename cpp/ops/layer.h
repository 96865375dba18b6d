// A layer is an op that can be called alone: each call is a program of just that op.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "base/sizes.h"
#include "ops/op.h"
#include "ops/routing.h"
#include "program/executor.h"
#include "program/predictor.h"
#include "runtime/lines.h"

namespace intelgemm {

// The arguments of one call. Rows may have any alignment. The outputs overlap nothing.
struct Batch {
  const void* x;
  Dtype dtype;
  int64_t rows;
  void* const* outputs;
  Dtype out_dtype;
  Routing routing = {};
  Lines callable = {};                 // the object through which the layer was called
  void (*between_passes)() = nullptr;  // it may throw, which ends the call
  const float* scales = nullptr;       // for rows of int8
  // In elements, or -1 where the rows are contiguous.
  int64_t x_stride = -1;
  int64_t out_stride = -1;
};

class Layer : Uncopyable {
 public:
  static constexpr int kMaxOutputs = 64;

  Layer(ExecutorPtr executor, OpPtr op) : executor_(std::move(executor)), op_(std::move(op)) {}
  ~Layer();

  const Op& op() const { return *op_; }
  // Computes the batch's outputs. Throws as Op::check does, before anything is written.
  // A large batch runs in passes over equal parts of its rows, which bounds its memory and lets Ctrl-C in.
  void run(const Batch& batch);
  // Has idle workers load the weights that a call starts with, as far as those are known.
  void prefetch();

 private:
  int64_t rows_per_pass(const Batch& batch) const;
  void run_pass(const Batch& batch, int64_t first, int rows);

  const ExecutorPtr executor_;
  const OpPtr op_;
  Prediction prediction_;
};
using LayerPtr = std::shared_ptr<Layer>;

}  // namespace intelgemm
