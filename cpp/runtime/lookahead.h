// Look-ahead: a thread that has run out of work reads the weights of its next share into its L2 cache.
// It uses loads and not prefetches, because AMD cores drop the prefetches that find their miss queue
// full, which in a burst is most of them.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "kernels/limits.h"
#include "runtime/board.h"

namespace intelgemm {

// A range of weights, and the shares that read it. Spans that name the same shares count as one range,
// which those shares divide equally.
struct Span {
  uintptr_t address;
  uint32_t lines;
  uint16_t first_share, end_share;
  bool is_of(int share) const { return first_share <= share && share < end_share; }
};

// It does not own its spans, which are in the order of their shares.
struct Lookahead {
  static constexpr int kMaxSpans = 2048;  // with more, a stage is too long for its start to matter
  int shares = 0, count = 0;
  int stripes = 1;  // a share of a span is cut into this many equal parts, which are read side by side
  int streams = 4;  // the stripes are cut further, into about this many streams
  int grain = 1;    // a stripe starts on a multiple of this many lines, which is a panel
  const Span* spans = nullptr;

  // Loads a share into L2, in the order of its use, until `budget` lines are spent or `stop` is true.
  // Returns the rest of the budget. With `tail`, it loads only each stripe's second half, which is the
  // part that others take over.
  template <class Stop>
  int64_t load(int share, int64_t budget, bool tail, Stop&& stop) const {
    const Span *const last = spans + count,
                      *span = std::find_if(spans, last, [=](const Span& each) { return each.is_of(share); });
    if (span == last) return budget;
    int64_t total = 0;
    for (const Span* each = span; each != last; ++each) total += each->is_of(share) ? each->lines : 0;
    const int index = share - span->first_share, parts = span->end_share - span->first_share;
    int64_t begin = total * index / parts, end = total * (index + 1) / parts;
    for (; span != last && budget > 0; ++span) {
      if (!span->is_of(share)) continue;
      const int64_t from = std::max<int64_t>(begin, 0), to = std::min<int64_t>(end, span->lines);
      if (from < to)
        budget = load_piece(span->address + uintptr_t(from) * kLine, to - from, budget, tail, stop);
      begin -= span->lines;
      end -= span->lines;
    }
    return budget;
  }

 private:
  static constexpr int kLinesPerCheck = 16;

  template <class Stop>
  int64_t load_piece(uintptr_t address, int64_t lines, int64_t budget, bool tail, Stop&& stop) const {
    const int64_t spacing = lines / grain / stripes * grain;
    // What follows the last whole stripe is read as one.
    const int across = spacing > 0 ? stripes : 1;
    const int64_t length = across > 1 ? spacing : lines, rest = lines - across * length;
    const int64_t each = std::min(tail ? length / 2 : length, budget / across);
    const int fold = std::max(streams / across, 1), total = across * fold;
    uintptr_t starts[kMaxStreams];
    for (int i = 0; i < total; ++i) {
      const int64_t start = i / fold * length + (tail ? length - each : 0) + i % fold * (each / fold);
      starts[i] = address + uintptr_t(start) * kLine;
    }
    for (int64_t line = 0, unchecked = 0; line < each / fold; ++line) {
      for (int i = 0; i < total; ++i)
        (void)*reinterpret_cast<const volatile uint8_t*>(starts[i] + uintptr_t(line) * kLine);
      if ((unchecked += total) < kLinesPerCheck) continue;
      if (stop()) return 0;
      unchecked = 0;
    }
    budget -= each * across;
    return rest > 0 ? load_piece(address + uintptr_t(lines - rest) * kLine, rest, budget, tail, stop)
                    : budget;
  }
};

// A Lookahead with one writer and many readers, under a sequence lock.
class alignas(kLinePair) SharedLookahead {
 public:
  void store(const Lookahead* next) {
    const int count = next ? next->count : 0;
    if (count == 0 && is_empty_) return;  // so that the readers keep the line
    is_empty_ = count == 0;
    put(0, ++version_ << 32);
    for (int i = 0; i < count; ++i) {
      const Span& span = next->spans[i];
      put(2 + 2 * i, span.address);
      put(3 + 2 * i, uint64_t(span.lines) << 32 | uint64_t(span.first_share) << 16 | span.end_share);
    }
    if (count == 0) return;
    put(1, uint64_t(next->grain) << 16 | uint64_t(next->stripes << 8 | next->streams));
    put(0, version_ << 32 | uint64_t(next->shares << 16 | count));
  }

  // Copies the spans of a seat's share alone, into room for kMaxSpans. False if there is nothing for it to
  // load, or it is being replaced.
  bool load(int seat, int seats, Lookahead& next, Span* spans) const {
    const uint64_t header = get(0), layout = get(1);
    const int count = header & 0xFFFF;
    next = {int(header >> 16 & 0xFFFF), 0,    int(layout >> 8 & 0xFF), int(layout & 0xFF),
            int(layout >> 16),          spans};
    if (!owns_a_share(seat, seats, next.shares)) return false;
    const int share = first_share_from(seat, seats, next.shares);
    int first = 0;
    for (int end = count; first < end && span(first).end_share <= share;) {
      const int middle = (first + end) / 2;
      span(middle).end_share <= share ? first = middle + 1 : end = middle;
    }
    while (first < count && (spans[next.count] = span(first++)).is_of(share)) ++next.count;
    return next.count > 0 && get(0) == header;
  }

 private:
  uint64_t get(int index) const { return words_[index].load(std::memory_order_acquire); }
  void put(int index, uint64_t value) { words_[index].store(value, std::memory_order_release); }
  Span span(int index) const {
    const uint64_t extent = get(3 + 2 * index);
    return {get(2 + 2 * index), uint32_t(extent >> 32), uint16_t(extent >> 16), uint16_t(extent)};
  }

  std::atomic<uint64_t> words_[2 + 2 * Lookahead::kMaxSpans] = {};
  alignas(kLinePair) uint64_t version_ = 0;  // these two are the writer's own
  bool is_empty_ = true;
};

}  // namespace intelgemm
