// *Chores* are a few pieces of work that several threads of one stage all need done, such as quantizing a
// node's copy of the rows. Each is done once, and needs no stage of its own.
//
// Some of the threads are *eager*, and claim chores at once. The others load their weights meanwhile, so
// memory is not idle. They claim chores too if that takes long, since an eager thread may be asleep.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "base/sizes.h"
#include "runtime/board.h"
#include "runtime/loader.h"
#include "runtime/waiting.h"

namespace intelgemm {

// It lives in zeroed memory. Each counter has the stage's serial number in its upper bits, so nothing is
// reset: what an earlier stage left is less than this stage's zero.
class Chores {
 public:
  // Calls work(index) for those that this thread gets. Returns once all `count` of them are done.
  template <class Work>
  void complete(Claim& claim, int count, bool is_eager, Work&& work) {
    const uint64_t zero = claim.serial() << 16;
    const uint64_t all = zero + uint64_t(count);
    auto is_done = [&] { return done_.load(std::memory_order_acquire) == all; };
    if (is_done()) return;
    if (!is_eager) {
      const int64_t deadline = now_ns() + kPatienceNs;
      claim.loader().wait([&] { return is_done() || now_ns() >= deadline; });
      if (is_done()) return;
    }
    uint64_t claimed = claimed_.load(kRelaxed);
    while (claimed != all) {
      const uint64_t next = std::max(claimed, zero);
      if (!claimed_.compare_exchange_weak(claimed, next + 1, kRelaxed)) continue;
      work(int(next - zero));
      count_one_done(zero);
      claimed = claimed_.load(kRelaxed);
    }
    claim.loader().wait(is_done);
  }

 private:
  static constexpr int64_t kPatienceNs = 3000;

  void count_one_done(uint64_t zero) {
    uint64_t done = done_.load(kRelaxed);
    while (!done_.compare_exchange_weak(done, std::max(done, zero) + 1, std::memory_order_release)) {
    }
  }

  alignas(kLinePair) std::atomic<uint64_t> claimed_;
  alignas(kLinePair) std::atomic<uint64_t> done_;
};

}  // namespace intelgemm
