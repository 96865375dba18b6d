// The sums so far of panels whose ic is split among threads. Whoever adds the last part finishes the
// panels, so nobody waits for a neighbour and no further stage is needed. The sums are exact in any order.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>

#include "base/assert.h"
#include "base/sizes.h"
#include "runtime/lines.h"
#include "runtime/waiting.h"

namespace intelgemm {

// It lives in zeroed memory, and is ready for the next stage once its panels are complete.
struct alignas(kLinePair) PartialSums {
  std::atomic<bool> locked;
  int added_quads;

  // Adds `quads` worth of sums. Returns true if they were the last, and then `sums` holds the totals.
  // Until then those are in `memory`, which has room for `rows` times `row_bytes`.
  template <class Sum>
  bool add(Sum* sums, int stride, uint8_t* memory, int rows, int row_bytes, int quads, int all_quads) {
    constexpr int64_t kSpinNs = 10'000;
    prefetch_to_write(this);
    for (int at = 0; at < rows * row_bytes; at += kLine) prefetch_to_write(memory + at);
    wait_until(kSpinNs, [this] { return !locked.exchange(true, std::memory_order_acquire); });

    const bool is_first = added_quads == 0;
    added_quads += quads;
    INTELGEMM_ASSERT(added_quads <= all_quads);
    const bool is_last = added_quads == all_quads;
    const int columns = row_bytes / int(sizeof(Sum));
    for (int row = 0; row < rows; ++row) {
      Sum* const row_sums = sums + row * stride;
      Sum* const row_totals = reinterpret_cast<Sum*>(memory) + row * columns;
      if (!is_first) {
        for (int i = 0; i < columns; ++i) row_sums[i] += row_totals[i];
      }
      if (!is_last) std::memcpy(row_totals, row_sums, size_t(row_bytes));
    }
    if (is_last) added_quads = 0;
    locked.store(false, std::memory_order_release);
    return is_last;
  }
};

}  // namespace intelgemm
