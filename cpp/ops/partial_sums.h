// The sums so far of panels whose ic is split among threads. Whoever adds the last part finishes the
// panels, so nobody waits for a neighbour and no further stage is needed. The sums are exact in any order.
#pragma once

#include <atomic>
#include <cstring>

#include "kernels/kernels.h"
#include "runtime/lines.h"
#include "runtime/waiting.h"

namespace intelgemm {

class PartialSums {
 public:
  // Lives in zeroed memory, and is ready for the next stage once its panels are complete.
  struct alignas(kLinePair) Progress {
    std::atomic<bool> locked;
    int quads;
  };

  // `totals` has room for `rows` times `row_bytes`.
  PartialSums(Progress& progress, uint8_t* totals, int rows, int row_bytes)
      : progress_(progress), totals_(totals), rows_(rows), row_bytes_(row_bytes) {}

  // Adds `quads` worth of sums. Returns true if they were the last, and then `sums` holds the totals.
  template <class Sum>
  bool add(Sum* sums, int quads, int all_quads) const {
    prefetch_to_write(&progress_);
    for (int at = 0; at < rows_ * row_bytes_; at += kLine) prefetch_to_write(totals_ + at);
    wait_until(10'000, [this] { return !progress_.locked.exchange(true, std::memory_order_acquire); });
    const bool is_first = progress_.quads == 0, is_last = (progress_.quads += quads) == all_quads;
    INTELGEMM_ASSERT(progress_.quads <= all_quads);
    const int columns = row_bytes_ / int(sizeof(Sum));
    Sum* totals = reinterpret_cast<Sum*>(totals_);
    for (int row = 0; row < rows_; ++row, sums += kSumsStride, totals += columns) {
      for (int i = 0; !is_first && i < columns; ++i) sums[i] += totals[i];
      if (!is_last) std::memcpy(totals, sums, size_t(row_bytes_));
    }
    if (is_last) progress_.quads = 0;
    progress_.locked.store(false, std::memory_order_release);
    return is_last;
  }

 private:
  Progress& progress_;
  uint8_t* const totals_;
  const int rows_, row_bytes_;
};

}  // namespace intelgemm
