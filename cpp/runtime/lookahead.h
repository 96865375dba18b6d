// What idle threads should load next. They load it, and do not prefetch it: AMD cores drop the
// prefetches that find their miss queue full, which in a burst is most of them.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "kernels/kernels.h"
#include "runtime/board.h"

namespace intelgemm {

// The spans that name the same shares are read by them in equal parts, as if joined end to end.
struct Span {
  uintptr_t address;
  uint32_t lines;
  uint16_t first_share, end_share;
  bool is_of(int share) const { return first_share <= share && share < end_share; }
};

struct Lookahead {
  static constexpr int kMaxSpans = 64;  // nine experts on six nodes
  int shares = 0, count = 0;
  int stripes = 1;  // a share is read as this many equal parts, side by side
  Span spans[kMaxSpans];

  void assign(const Lookahead& other) {
    shares = other.shares, count = other.count, stripes = other.stripes;
    std::copy_n(other.spans, count, spans);
  }

  // Loads a share into L2 until `budget` lines are spent or `stop` is true. Returns what is left.
  // With `tail`, only what its owner may leave to others: the second half of each stripe.
  template <class Stop>
  int64_t load(int share, int64_t budget, bool tail, Stop&& stop) const {
    const Span* first =
        std::find_if(spans, spans + count, [=](const Span& span) { return span.is_of(share); });
    if (first == spans + count) return budget;
    int64_t total = 0;
    for (int i = 0; i < count; ++i) total += spans[i].is_of(share) ? spans[i].lines : 0;
    const int64_t length = total / (first->end_share - first->first_share),
                  start = length * (share - first->first_share);
    if (!tail)
      return load_range(share, start, start + std::min(length, budget), stop)
                 ? std::max<int64_t>(budget - length, 0)
                 : 0;
    const int64_t each = std::min(length / 2, budget) / stripes;
    for (int stripe = 1; stripe <= stripes; ++stripe) {
      const int64_t end = start + length * stripe / stripes;
      if (!load_range(share, end - each, end, stop)) return 0;
    }
    return budget - each * stripes;
  }

 private:
  template <class Stop>
  bool load_range(int share, int64_t begin, int64_t end, Stop&& stop) const {
    for (const Span* span = spans; span != spans + count; ++span) {
      if (!span->is_of(share)) continue;
      const int64_t from = std::max<int64_t>(begin, 0), to = std::min<int64_t>(end, span->lines);
      if (from < to && !load_lines(span->address + uintptr_t(from) * kLine, to - from, stop)) return false;
      begin -= span->lines, end -= span->lines;
    }
    return true;
  }

  template <class Stop>
  static bool load_lines(uintptr_t address, int64_t lines, Stop&& stop) {
    constexpr int kStreams = 4;
    const int64_t length = lines / kStreams;
    for (int64_t line = 0; line < length; ++line) {
      if (line % 4 == 0 && stop()) return false;
      for (int stream = 0; stream < kStreams; ++stream) {
        (void)*reinterpret_cast<const volatile uint8_t*>(address + uintptr_t(stream * length + line) * kLine);
      }
    }
    return true;
  }
};

// One writer and many readers, under a sequence lock.
class alignas(kLinePair) SharedLookahead {
 public:
  void store(const Lookahead* next) {
    const int count = next ? next->count : 0;
    if (count == 0 && is_empty_) return;  // so that the readers keep the line
    is_empty_ = count == 0;
    put(0, ++version_ << 32);
    for (int i = 0; i < count; ++i) {
      const Span& span = next->spans[i];
      put(1 + 2 * i, span.address);
      put(2 + 2 * i, uint64_t(span.lines) << 32 | uint64_t(span.first_share) << 16 | span.end_share);
    }
    if (count > 0) put(0, version_ << 32 | uint64_t(next->stripes << 24 | next->shares << 8 | count));
  }

  // False if there is nothing to load, or it is being replaced.
  bool load(Lookahead& next) const {
    const uint64_t header = get(0);
    next.stripes = header >> 24 & 0xFF, next.shares = header >> 8 & 0xFFFF, next.count = header & 0xFF;
    for (int i = 0; i < next.count; ++i) {
      const uint64_t extent = get(2 + 2 * i);
      next.spans[i] = {get(1 + 2 * i), uint32_t(extent >> 32), uint16_t(extent >> 16), uint16_t(extent)};
    }
    return next.count > 0 && get(0) == header;
  }

 private:
  uint64_t get(int index) const { return words_[index].load(std::memory_order_acquire); }
  void put(int index, uint64_t value) { words_[index].store(value, std::memory_order_release); }

  std::atomic<uint64_t> words_[1 + 2 * Lookahead::kMaxSpans] = {};
  alignas(kLinePair) uint64_t version_ = 0;  // these two are the writer's own
  bool is_empty_ = true;
};

}  // namespace intelgemm
