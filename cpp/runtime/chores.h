// *Chores* are a few pieces of work that several threads of one stage all need done, such as quantizing a
// node's copy of the rows. Each is done once, and needs no stage of its own.
//
// Some of the threads are *eager*, and claim chores at once. The others load their weights meanwhile, so
// memory is not idle. They claim chores too if that takes long, since an eager thread may be asleep.
#pragma once

#include "runtime/loader.h"

namespace intelgemm {

// Lives in zeroed memory. Each word carries the stage's serial number, so nothing is reset.
class Chores {
 public:
  // Calls work(index) for those that this thread gets. Returns once all `count` of them are done.
  template <class Work>
  void complete(Claim& claim, int count, bool is_eager, Work&& work) {
    const uint64_t none = claim.serial() << 16, all = none + uint64_t(count);
    auto is_done = [&] { return done_.load(std::memory_order_acquire) == all; };
    if (is_done()) return;
    if (!is_eager) {
      const int64_t deadline = now_ns() + kPatienceNs;
      claim.loader().wait([&] { return is_done() || now_ns() >= deadline; });
      if (is_done()) return;
    }
    for (uint64_t old = claimed_.load(std::memory_order_relaxed); old != all;) {
      const uint64_t next = std::max(old, none);
      if (!claimed_.compare_exchange_weak(old, next + 1, std::memory_order_relaxed)) continue;
      work(int(next - none));
      uint64_t done = done_.load(std::memory_order_relaxed);
      while (!done_.compare_exchange_weak(done, std::max(done, none) + 1, std::memory_order_release,
                                          std::memory_order_relaxed)) {
      }
      old = claimed_.load(std::memory_order_relaxed);
    }
    claim.loader().wait(is_done);
  }

 private:
  static constexpr int64_t kPatienceNs = 3000;

  alignas(kLinePair) std::atomic<uint64_t> claimed_;
  alignas(kLinePair) std::atomic<uint64_t> done_;
};

}  // namespace intelgemm
