// Look-ahead: a thread that has run out of work reads the weights of its next share into its L2 cache.
// It uses loads and not prefetches, because AMD cores drop the prefetches that find their miss queue
// full, which in a burst is most of them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/sizes.h"
#include "kernels/kernels.h"
#include "runtime/board.h"

namespace intelgemm {

// A range of weights, and the shares that read it. Spans that name the same shares count as one range,
// which those shares divide equally.
// It has no default values, since waiting threads make long arrays of it on their stacks.
struct Span {
  uintptr_t address;
  uint32_t lines;
  uint16_t first_share;
  uint16_t end_share;

  bool is_of(int share) const { return first_share <= share && share < end_share; }
};

// One stage's weights. It does not own its spans, which are in the order of their shares.
struct Lookahead {
  static constexpr int kMaxSpans = 512;  // with more, a stage is too long for its start to matter

  // What to load of each stripe. The tail is at most its second half, which other threads take over.
  enum class Portion { whole, tail };

  int shares = 0;
  int count = 0;    // of the spans
  int stripes = 1;  // a share of a span is cut into this many equal parts, which are read side by side
  int streams = 4;  // the stripes are cut further, into about this many streams
  int grain = 1;    // a stripe starts on a multiple of this many lines, which is a panel
  const Span* spans = nullptr;
  int unknown = 0;                  // about how many lines each share reads beside the spans
  const Lookahead* next = nullptr;  // those of the next stage that has any

  // Loads up to `budget` lines of a share into L2, in the order of their use. It skips the first `done`
  // lines, and leaves in `done` how far it got. Returns false if `stop` came true first.
  template <class Stop>
  bool load(int share, int64_t budget, Portion portion, int64_t& done, Stop&& stop) const;

 private:
  // Streams of equal length, which are loaded side by side.
  struct Streams {
    uintptr_t starts[kMaxStreams];
    int count;
    int64_t length;   // the lines of each
    int64_t covered;  // the lines of the stripes that they come from

    // `before` is the lines of the share that come before these.
    template <class Stop>
    bool load(int64_t before, int64_t& done, Stop&& stop) const;
  };

  Streams streams_of(uintptr_t address, int64_t lines, int64_t budget, Portion portion) const;
};

template <class Stop>
inline bool Lookahead::load(int share, int64_t budget, Portion portion, int64_t& done, Stop&& stop) const {
  const Span* const end_span = spans + count;
  const Span* const first_span =
      std::find_if(spans, end_span, [=](const Span& span) { return span.is_of(share); });
  if (first_span == end_span) return true;

  int64_t total_lines = 0;
  for (const Span* span = first_span; span != end_span; ++span) {
    if (span->is_of(share)) total_lines += span->lines;
  }
  const int rank = share - first_span->first_share;
  const int peers = first_span->end_share - first_span->first_share;
  // The share's lines, counted from the start of the span at hand.
  int64_t begin = total_lines * rank / peers;
  int64_t end = total_lines * (rank + 1) / peers;

  int64_t passed = 0;
  for (const Span* span = first_span; span != end_span && end > 0; ++span) {
    if (!span->is_of(share)) continue;
    int64_t from = std::max<int64_t>(begin, 0);
    const int64_t to = std::min<int64_t>(end, span->lines);
    while (from < to && passed < budget) {
      const uintptr_t address = span->address + uintptr_t(from) * kLine;
      const Streams piece = streams_of(address, to - from, budget - passed, portion);
      if (!piece.load(passed, done, stop)) return false;
      passed += piece.count * piece.length;
      from += piece.covered;
    }
    begin -= span->lines;
    end -= span->lines;
  }
  return true;
}

template <class Stop>
inline bool Lookahead::Streams::load(int64_t before, int64_t& done, Stop&& stop) const {
  constexpr int kLinesPerCheck = 16;
  const int across = count;
  const int lines_per_check = (kLinesPerCheck + across - 1) / across;  // of each stream
  int64_t line = std::max<int64_t>(done - before, 0) / across;
  while (line < length) {
    for (const int64_t end = std::min(line + lines_per_check, length); line < end; ++line) {
      for (int stream = 0; stream < across; ++stream)
        (void)*reinterpret_cast<const volatile uint8_t*>(starts[stream] + uintptr_t(line) * kLine);
    }
    done = before + line * across;
    if (stop()) return false;
  }
  return true;
}

// Cuts the whole stripes at the start of a range into streams. A range that is too short for that, such as
// what follows the last stripe, is read as one stripe.
inline Lookahead::Streams Lookahead::streams_of(uintptr_t address, int64_t lines, int64_t budget,
                                                Portion portion) const {
  const bool is_tail = portion == Portion::tail;
  const int64_t spacing = lines / grain / stripes * grain;
  const int stripe_count = spacing > 0 ? stripes : 1;
  const int64_t stripe_lines = stripe_count > 1 ? spacing : lines;
  const int64_t loaded_lines = std::min(is_tail ? stripe_lines / 2 : stripe_lines, budget / stripe_count);
  const int64_t skipped_lines = is_tail ? stripe_lines - loaded_lines : 0;
  const int fold = std::max(streams / stripe_count, 1);

  Streams piece;
  piece.count = stripe_count * fold;
  piece.length = loaded_lines / fold;
  piece.covered = stripe_count * stripe_lines;
  for (int stream = 0; stream < piece.count; ++stream) {
    const int64_t line = stream / fold * stripe_lines + skipped_lines + stream % fold * piece.length;
    piece.starts[stream] = address + uintptr_t(line) * kLine;
  }
  return piece;
}

}  // namespace intelgemm
