// Reads a matrix from a file, and quantizes and packs it, on the whole team. Each thread does panels of its
// own node, one at a time, so nothing as large as the matrix is held beside it.
#pragma once

#include "kernels/kernels.h"
#include "ops/matrix.h"
#include "program/executor.h"

namespace intelgemm {

// The first three are those of Dtype.
enum class StoredType : uint8_t { float32, bfloat16, float16, e4m3, e5m2, int8 };
constexpr const char* kStoredTypeNames[] = {"F32", "BF16", "F16", "F8_E4M3", "F8_E5M2", "I8"};

struct StoredRows {
  int file;
  int64_t offset;
  StoredType type;
  // For the types of one byte: a scale for each block of height x width. int8's blocks span whole rows.
  const float* scales;
  int height, width;
  const float* factors;  // unless null, one for each input
};

// A row that is not finite gets a scale of NaN. Returns 0, an errno, or -1 if the file ends too soon.
int read_matrix(Executor& executor, const Kernels& kernels, const StoredRows& from, Matrix& matrix);

}  // namespace intelgemm
