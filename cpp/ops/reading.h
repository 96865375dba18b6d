// Reads a matrix from a file, and quantizes and packs it, on the whole team. Each thread does panels of its
// own node, one at a time, so nothing as large as the matrix is held beside it.
#pragma once

#include <cstdint>

#include "formats/rounder.h"
#include "kernels/kernels.h"
#include "ops/matrix.h"
#include "ops/multiply.h"
#include "program/executor.h"

namespace intelgemm {

// The first three are those of Dtype.
enum class StoredType : uint8_t { float32, bfloat16, float16, e4m3, e5m2, int8 };
constexpr const char* kStoredTypeNames[] = {"F32", "BF16", "F16", "F8_E4M3", "F8_E5M2", "I8"};

// A matrix that lies in a file, row after row.
struct StoredRows {
  int file;
  int64_t offset;
  StoredType type;
  // For the types of one byte: a scale for each block of height x width. int8's blocks span whole rows.
  const float* scales;
  int height;
  int width;
  const float* factors;  // unless null, one for each input
};

constexpr int kFileTooShort = -1;

// Fills a matrix of int8, or of levels if there is a rounder. A row that is not finite gets a scale of NaN.
// Returns 0, an errno, or kFileTooShort.
int read_matrix(Executor& executor, const Kernels& kernels, const StoredRows& from, const Rounder* rounder,
                Matrix& matrix);

}  // namespace intelgemm
