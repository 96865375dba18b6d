// What idle threads should load next. It is plain addresses, used only for prefetching, which
// cannot fault. So a worker may act on a stale or half-written copy, even of a freed layer.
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
};

struct Lookahead {
  static constexpr int kMaxSpans = 24;
  int shares = 0, count = 0;
  Span spans[kMaxSpans];

  void assign(const Lookahead& other) {
    shares = other.shares, count = other.count;
    std::copy_n(other.spans, count, spans);
  }

  // Loads a share into L2 until `budget` lines are spent or `stop` is true. Returns what is left.
  // Others can take over only the end of a share, which `from_back` loads.
  template <class Stop>
  int64_t load(int share, int64_t budget, bool from_back, Stop&& stop) const {
    auto mine = [share](const Span& span) { return span.first_share <= share && share < span.end_share; };
    const Span* first = std::find_if(spans, spans + count, mine);
    if (first == spans + count) return budget;
    int64_t total = 0;
    for (int i = 0; i < count; ++i) total += mine(spans[i]) ? spans[i].lines : 0;
    const int index = share - first->first_share, parts = first->end_share - first->first_share;
    int64_t begin = total * index / parts, end = total * (index + 1) / parts;
    if (end - begin > budget) from_back ? begin = end - budget : end = begin + budget;
    budget -= end - begin;
    for (int i = 0; i < count; ++i) {
      if (!mine(spans[i])) continue;
      const int64_t from = std::max<int64_t>(begin, 0), to = std::min<int64_t>(end, spans[i].lines);
      if (from < to && !load_lines(spans[i].address + uintptr_t(from) * kLine, to - from, stop)) return 0;
      begin -= spans[i].lines, end -= spans[i].lines;
    }
    return budget;
  }

 private:
  template <class Stop>
  static bool load_lines(uintptr_t address, int64_t lines, Stop&& stop) {
    constexpr int kStreams = 4;
    const int64_t length = ceil_div(lines, kStreams);
    for (int64_t line = 0; line < length; ++line) {
      if (line % 4 == 0 && stop()) return false;
      for (int stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(reinterpret_cast<const void*>(address + uintptr_t(stream * length + line) * kLine),
                           0, 2);
      }
    }
    return true;
  }
};

// One writer and many readers, with no lock between them.
class alignas(kLinePair) SharedLookahead {
 public:
  void store(const Lookahead* next) {
    const int count = next ? next->count : 0;
    put(0, count ? uint64_t(next->shares) << 8 | uint64_t(count) : 0);
    for (int i = 0; i < count; ++i) {
      const Span& span = next->spans[i];
      put(1 + 2 * i, span.address);
      put(2 + 2 * i, uint64_t(span.lines) << 32 | uint64_t(span.first_share) << 16 | span.end_share);
    }
  }

  void load(Lookahead& next) const {
    const uint64_t header = get(0);
    next.shares = int(header >> 8), next.count = header & 0xFF;
    for (int i = 0; i < next.count; ++i) {
      const uint64_t extent = get(2 + 2 * i);
      next.spans[i] = {get(1 + 2 * i), uint32_t(extent >> 32), uint16_t(extent >> 16), uint16_t(extent)};
    }
  }

 private:
  uint64_t get(int index) const { return words_[index].load(std::memory_order_relaxed); }
  void put(int index, uint64_t value) {
    if (get(index) != value)
      words_[index].store(value, std::memory_order_relaxed);  // else the line stays shared
  }

  std::atomic<uint64_t> words_[1 + 2 * Lookahead::kMaxSpans] = {};
};

}  // namespace intelgemm
