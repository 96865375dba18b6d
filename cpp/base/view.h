// A view is a matrix of floats in memory that it does not own. Its rows may lie any distance apart.
#pragma once

#include "base/assert.h"
#include "base/sizes.h"

namespace intelgemm {

template <class Byte>
struct BasicView {
  Byte* data;
  int64_t stride;  // bytes from one row to the next
  int rows, columns;
  Dtype dtype;

  Byte* at(int row, int64_t column = 0) const {
    INTELGEMM_ASSERT(0 <= row && row < rows && 0 <= column && column < columns);
    return data + row * stride + column * size_of(dtype);
  }
  float* floats(int row, int64_t column = 0) const {
    INTELGEMM_ASSERT(dtype == Dtype::float32);
    return reinterpret_cast<float*>(at(row, column));
  }
  BasicView row_range(int first, int count) const {
    INTELGEMM_ASSERT(0 <= first && 0 <= count && first + count <= rows);
    return {
        .data = data + first * stride, .stride = stride, .rows = count, .columns = columns, .dtype = dtype};
  }
  BasicView column_range(int first, int count) const {
    INTELGEMM_ASSERT(0 <= first && 0 <= count && first + count <= columns);
    return {.data = data + int64_t(first) * size_of(dtype),
            .stride = stride,
            .rows = rows,
            .columns = count,
            .dtype = dtype};
  }
  BasicView<const uint8_t> read_only() const { return {data, stride, rows, columns, dtype}; }
};

using View = BasicView<uint8_t>;
using ConstView = BasicView<const uint8_t>;

// Whether two ranges of memory share a byte.
inline bool overlap(const void* a, int64_t a_bytes, const void* b, int64_t b_bytes) {
  return uintptr_t(a) < uintptr_t(b) + uintptr_t(b_bytes) && uintptr_t(b) < uintptr_t(a) + uintptr_t(a_bytes);
}

}  // namespace intelgemm
