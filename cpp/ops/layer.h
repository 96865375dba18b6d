// What all layer types have in common. A layer only describes phases; the executor runs them.
#pragma once

#include <memory>
#include <vector>

#include "ops/executor.h"

namespace intelgemm {

// Contiguous rows of any alignment. The outputs have x's dtype, and overlap nothing.
struct Batch {
  const void* x;
  Dtype dtype;
  int64_t rows;
  void* const* outputs;
  // For a mixture of experts: [rows, top_k] each.
  const int64_t* ids = nullptr;
  const float* weights = nullptr;
  int64_t top_k = 0;
  Lines caller = {};  // the object through which the layer was called
};

inline bool overlap(const void* a, int64_t a_bytes, const void* b, int64_t b_bytes) {
  return uintptr_t(a) < uintptr_t(b) + uintptr_t(b_bytes) && uintptr_t(b) < uintptr_t(a) + uintptr_t(a_bytes);
}

using MatrixPtr = std::shared_ptr<const Matrix>;
using PlansPtr = std::shared_ptr<const Plans>;

class Layer {
 public:
  static constexpr int kMaxOutputs = 64;

  // Each layer type calls Executor::forget first, while its Successor is still there.
  virtual ~Layer() = default;
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;

  int64_t ic() const { return ic_; }
  int outputs() const { return outputs_; }
  int64_t oc(int output) const { return output == 0 ? first_oc_ : other_ocs_[size_t(output) - 1]; }

  virtual void run(const Batch& batch) = 0;
  // Has idle workers load the weights that a call starts with.
  virtual void prefetch() = 0;

 protected:
  Layer(std::shared_ptr<Executor> executor, int planes, int64_t ic, const std::vector<int64_t>& ocs)
      : executor_(std::move(executor)),
        planes_(planes),
        outputs_(int(ocs.size())),
        ic_(ic),
        first_oc_(ocs[0]),
        other_ocs_(ocs.begin() + 1, ocs.end()) {}

  // Calls pass(first row, rows) over equal parts of a batch, so that scratch memory stays bounded.
  template <class Pass>
  static void in_passes(int64_t rows, int64_t scratch_per_row, Pass&& pass) {
    constexpr int64_t kMaxRows = 1024, kMaxScratch = 128 << 20;
    int64_t each = rows;
    if (rows > kMaxRows || rows * scratch_per_row > kMaxScratch) {
      each = ceil_div(rows, ceil_div(rows, std::clamp<int64_t>(kMaxScratch / scratch_per_row, 1, kMaxRows)));
    }
    for (int64_t first = 0; first < rows; first += each) pass(first, int(std::min(each, rows - first)));
  }

  // The most that a row takes once it is encoded.
  int64_t encoded_bytes(int64_t width) const { return 4 * planes_ * width; }

  Rows input(const Batch& batch, int64_t first, int rows) const {
    const int64_t stride = ic_ * size_of(batch.dtype);
    return {static_cast<const uint8_t*>(batch.x) + first * stride, stride, rows, int(ic_), batch.dtype};
  }
  // For a phase that is described only to be prefetched.
  Rows unread_row() const { return {nullptr, 0, 1, int(ic_), Dtype::float32}; }
  Output output(const Batch& batch, int index, int64_t first) const {
    const int64_t stride = oc(index) * size_of(batch.dtype);
    return {static_cast<uint8_t*>(batch.outputs[index]) + first * stride, stride, batch.dtype};
  }

  const std::shared_ptr<Executor> executor_;
  const int planes_;

 private:
  const int outputs_;
  const int64_t ic_, first_oc_;
  const std::vector<int64_t> other_ocs_;
};

}  // namespace intelgemm
