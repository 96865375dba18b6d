// The sums so far of a panel whose ic is split among threads. Whoever adds the last part finishes the
// panel, so nobody waits for a neighbour and no further stage is needed. Integer sums add in any order.
#pragma once

#include <atomic>

#include "runtime/lines.h"
#include "runtime/waiting.h"
#include "schedule/knobs.h"

namespace intelgemm {

// Lives in zeroed memory, and is ready for the next stage once a panel is complete.
class alignas(2 * kLine) PartialSums {
 public:
  void prefetch(int rows) const {
    prefetch_to_write(this);
    for (int row = 0; row < rows; ++row) prefetch_to_write(sums_[row]);
  }

  // Adds `quads` worth of sums. Returns true if they were the last, and then `sums` holds the totals.
  bool add(int32_t* sums, int rows, int quads, int all_quads) {
    INTELGEMM_ASSERT(rows <= kMaxDecodeRows);
    wait_until(10'000, [this] { return !locked_.exchange(true, std::memory_order_acquire); });
    for (int row = 0; row < rows; ++row) {
      int32_t* own = sums + row * kSumsStride;
      for (int i = 0; i < kPanelWidth; ++i) {
        sums_[row][i] = uint32_t(own[i]) + (quads_ > 0 ? sums_[row][i] : 0);
        own[i] = int32_t(sums_[row][i]);
      }
    }
    const bool complete = (quads_ += quads) == all_quads;
    INTELGEMM_ASSERT(quads_ <= all_quads);
    if (complete) quads_ = 0;
    locked_.store(false, std::memory_order_release);
    return complete;
  }

 private:
  std::atomic<bool> locked_;
  int quads_;
  alignas(kLine) uint32_t sums_[kMaxDecodeRows][kPanelWidth];
};

}  // namespace intelgemm
