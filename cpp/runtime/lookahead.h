// Look-ahead: a thread that has run out of work reads the weights of its next share into its L2 cache.
// It uses loads and not prefetches, because AMD cores drop the prefetches that find their miss queue
// full, which in a burst is most of them.
#pragma once

#include <algorithm>

#include "kernels/kernels.h"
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

// The weights of the next few stages, where every thread can read them.
//
// Each Lookahead gets a number, and is copied into a ring of slots. So a late thread never follows a pointer
// into a program that has ended. Only the thread that leads the team writes, under a sequence lock.
class Upcoming {
 public:
  static constexpr int kSlots = 8;

  // Drops all that is there, and goes on with a chain of weights, which may be null.
  void start(const Lookahead* chain) {
    first_ = end_;
    front_ = unpublished_ = chain;
  }
  // Keeps what is published, and lets go of the rest of the chain.
  void detach() { front_ = unpublished_ = nullptr; }
  // The first weights that no stage has begun yet, and their number.
  const Lookahead* front() const { return front_; }
  uint64_t first() const { return first_; }
  bool is_empty() const { return first_ == end_; }

  // The stage of `front` begins. Its slot stays for as long as it runs.
  void pop() {
    front_ = front_->next;
    if (first_++ < end_) return;
    ++end_;
    unpublished_ = front_;
  }
  void publish(int count = kSlots - 1) {
    for (; unpublished_ && end_ < first_ + uint64_t(count); ++end_, unpublished_ = unpublished_->next)
      slots_[end_ % kSlots].write(end_, *unpublished_);
  }

  // Copies the spans of a seat's share alone, into room for kMaxSpans. False if that number is not there.
  bool read(uint64_t number, int seat, int seats, Lookahead& weights, Span* spans) const {
    return slots_[number % kSlots].read(number, seat, seats, weights, spans);
  }

 private:
  class alignas(kLinePair) Slot {
   public:
    void write(uint64_t number, const Lookahead& weights) {
      put(kNumber, 0);
      for (int i = 0; i < weights.count; ++i) {
        const Span& span = weights.spans[i];
        put(kSpans + 2 * i, span.address);
        put(kSpans + 2 * i + 1, uint64_t(span.lines) << 32 | span.first_share << 16 | span.end_share);
      }
      put(kSizes, uint64_t(weights.unknown) << 32 | uint64_t(weights.shares << 16 | weights.count));
      put(kLayout, uint64_t(weights.grain) << 16 | uint64_t(weights.stripes << 8 | weights.streams));
      put(kNumber, number);
    }

    bool read(uint64_t number, int seat, int seats, Lookahead& weights, Span* spans) const {
      if (get(kNumber) != number) return false;
      const uint64_t sizes = get(kSizes), layout = get(kLayout);
      weights = {int(sizes >> 16 & 0xFFFF), 0,     int(layout >> 8 & 0xFF), int(layout & 0xFF),
                 int(layout >> 16),         spans, int(sizes >> 32)};
      const int count = owns_a_share(seat, seats, weights.shares) ? sizes & 0xFFFF : 0;
      const int share = first_share_from(seat, seats, weights.shares);
      // The nodes have about equally many spans, so the search starts near its end.
      int first = count * seat / seats;
      while (first > 0 && span(first - 1).end_share > share) --first;
      while (first < count && span(first).end_share <= share) ++first;
      while (first < count && (spans[weights.count] = span(first++)).is_of(share)) ++weights.count;
      return get(kNumber) == number;
    }

   private:
    enum { kNumber, kSizes, kLayout, kSpans };
    uint64_t get(int index) const { return words_[index].load(std::memory_order_acquire); }
    void put(int index, uint64_t value) { words_[index].store(value, std::memory_order_release); }
    Span span(int index) const {
      const uint64_t extent = get(kSpans + 2 * index + 1);
      return {get(kSpans + 2 * index), uint32_t(extent >> 32), uint16_t(extent >> 16), uint16_t(extent)};
    }

    std::atomic<uint64_t> words_[kSpans + 2 * Lookahead::kMaxSpans] = {};
  };

  Slot slots_[kSlots];
  // These are the writer's own. The numbers [first_, end_) are published.
  alignas(kLinePair) uint64_t first_ = 1;
  uint64_t end_ = 1;
  const Lookahead *front_ = nullptr, *unpublished_ = nullptr;
};

}  // namespace intelgemm
