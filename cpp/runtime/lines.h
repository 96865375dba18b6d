// Cache lines that a thread will soon need. Asked for together, their misses overlap; found one by
// one through pointers, each costs a trip to memory or to another core.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/sizes.h"

namespace intelgemm {

// Starts taking a line from whichever core has it, ahead of a store.
inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));  // the builtin needs a flag; old CPUs ignore this
#else
  __builtin_prefetch(address, 1);
#endif
}

// Prefetches into L2, which takes more requests at once than L1 does.
inline void prefetch_range(const void* start, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kLine) __builtin_prefetch(static_cast<const char*>(start) + i, 0, 2);
}

// The first lines of an object, in one word. They are only ever prefetched, so the object may be gone.
class Lines {
 public:
  Lines() = default;
  Lines(const void* start, int64_t bytes) {
    const uintptr_t offset = uintptr_t(start) % kLine;
    const int64_t count = std::min(ceil_div(offset + bytes, kLine), kMost);
    if (start) word_ = uintptr_t(start) - offset + count;
  }
  Lines(const void* start, const void* end) : Lines(start, int64_t(uintptr_t(end) - uintptr_t(start))) {}
  template <class T, class Allocator>
  explicit Lines(const std::vector<T, Allocator>& items) : Lines(items.data(), items.size() * sizeof(T)) {}

  void fetch() const {
    for_each([](const void* line) { __builtin_prefetch(line); });
  }
  void fetch_to_write() const { for_each(prefetch_to_write); }

 private:
  static constexpr int64_t kMost = 12;  // more would only queue for the core's fill buffers

  template <class Visit>
  void for_each(Visit&& visit) const {
    const uintptr_t count = word_ % kLine;
    for (uintptr_t i = 0; i < count; ++i) visit(reinterpret_cast<const void*>(word_ - count + i * kLine));
  }

  uintptr_t word_ = 0;  // the address of the first line, plus the number of lines
};

}  // namespace intelgemm
