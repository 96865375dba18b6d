// Reads stored matrices, and rounds and packs them. Each thread does panels of its own node, one at a time,
// so nothing as large as a matrix is held beside it, unless the file has that transposed.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "formats/rounder.h"
#include "kernels/kernels.h"
#include "loading/stored_matrix.h"
#include "ops/matrix.h"
#include "program/executor.h"

namespace intelgemm {

// What went wrong with a matrix, if anything did.
struct Outcome {
  ReadError error;
  int64_t bad_row = -1;       // the first with a weight or a scale that is not finite
  bool is_far_apart = false;  // see formats/multipliers.h
};

// One matrix that is to be filled. Floats are rounded to its format.
struct Filling {
  std::shared_ptr<Matrix> matrix;
  std::shared_ptr<const StoredMatrix> stored;
  int64_t first_channel = 0;  // the stored one that becomes the matrix's first
  bool keeps_integers = false;
  int group_size = 0;                      // of the groups that floats are rounded to
  std::shared_ptr<const Rounder> rounder;  // for levels
  // Unless null, these scale the floats first.
  const float* column_factors = nullptr;
  const float* row_divisors = nullptr;
  bool leaves_page_cache = false;

  std::mutex mutex;
  Outcome outcome;
};

// Fills the matrices on the whole team. There is at least one, and no other thread reads their tensors.
void fill(Executor& executor, const Kernels& kernels, const std::vector<Filling*>& fillings);
// Fills the channels [first, end) on the calling thread. `first` starts a panel.
void fill_here(const Kernels& kernels, Filling& filling, int64_t first, int64_t end);

}  // namespace intelgemm
