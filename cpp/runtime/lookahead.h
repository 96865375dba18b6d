// Look-ahead: a thread that has run out of work reads the weights of its next share into its L2 cache.
// It uses loads and not prefetches, because AMD cores drop the prefetches that find their miss queue
// full, which in a burst is most of them.
#pragma once

#include <algorithm>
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

// One stage's weights. It does not own its spans, which are in the order of their shares.
struct Lookahead {
  static constexpr int kMaxSpans = 512;  // with more, a stage is too long for its start to matter
  int shares = 0, count = 0;
  int stripes = 1;  // a share of a span is cut into this many equal parts, which are read side by side
  int streams = 4;  // the stripes are cut further, into about this many streams
  int grain = 1;    // a stripe starts on a multiple of this many lines, which is a panel
  const Span* spans = nullptr;
  int unknown = 0;                  // about how many lines each share reads beside the spans
  const Lookahead* next = nullptr;  // those of the next stage that has any

  // Loads up to `budget` lines of a share into L2, in the order of their use. It skips the first `done`, and
  // counts the others there. Returns false if `stop` came true first. With `tail`, it loads only each
  // stripe's second half, which is the part that others take over.
  template <class Stop>
  bool load(int share, int64_t budget, bool tail, int64_t& done, Stop&& stop) const {
    const Span *const last = spans + count,
                      *span = std::find_if(spans, last, [=](const Span& each) { return each.is_of(share); });
    if (span == last) return true;
    int64_t total = 0, passed = 0;
    for (const Span* each = span; each != last; ++each) total += each->is_of(share) ? each->lines : 0;
    const int index = share - span->first_share, parts = span->end_share - span->first_share;
    int64_t begin = total * index / parts, end = total * (index + 1) / parts;
    for (; span != last && end > 0; ++span) {
      if (!span->is_of(share)) continue;
      const int64_t to = std::min<int64_t>(end, span->lines);
      for (int64_t from = std::max<int64_t>(begin, 0); from < to && passed < budget;) {
        Streams piece = streams_of(span->address + uintptr_t(from) * kLine, to - from, budget - passed, tail);
        if (!piece.load(passed, done, stop)) return false;
        passed += piece.count * piece.length;
        from += piece.covered;
      }
      begin -= span->lines;
      end -= span->lines;
    }
    return true;
  }

 private:
  struct Streams {
    uintptr_t starts[kMaxStreams];
    int count;
    int64_t length, covered;  // the lines of each, and of the stripes that they come from

    // `before` is the lines of the share that come before these.
    template <class Stop>
    bool load(int64_t before, int64_t& done, Stop&& stop) const {
      constexpr int kLinesPerCheck = 16;
      const int across = count, rounds = (kLinesPerCheck + across - 1) / across;
      for (int64_t line = std::max<int64_t>(done - before, 0) / across; line < length;) {
        for (const int64_t end = std::min(line + rounds, length); line < end; ++line) {
          for (int i = 0; i < across; ++i)
            (void)*reinterpret_cast<const volatile uint8_t*>(starts[i] + uintptr_t(line) * kLine);
        }
        done = before + line * across;
        if (stop()) return false;
      }
      return true;
    }
  };

  // Of the whole stripes at the start of a range. What follows the last one is read as a stripe of its own.
  Streams streams_of(uintptr_t address, int64_t lines, int64_t budget, bool tail) const {
    const int64_t spacing = lines / grain / stripes * grain;
    const int across = spacing > 0 ? stripes : 1, fold = std::max(streams / across, 1);
    const int64_t length = across > 1 ? spacing : lines;
    const int64_t each = std::min(tail ? length / 2 : length, budget / across);
    Streams made;
    made.count = across * fold;
    made.length = each / fold;
    made.covered = across * length;
    for (int i = 0; i < made.count; ++i) {
      const int64_t start = i / fold * length + (tail ? length - each : 0) + i % fold * made.length;
      made.starts[i] = address + uintptr_t(start) * kLine;
    }
    return made;
  }
};

}  // namespace intelgemm
