// The weights of the next few stages, where every thread can read them.
//
// Each Lookahead gets a number, and is copied into a ring of slots. So a late thread never follows a pointer
// into a program that has ended. Only the thread that leads the team writes, under a sequence lock.
#pragma once

#include <atomic>

#include "runtime/lookahead.h"

namespace intelgemm {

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
        put(kSpans + 2 * i + 1,
            uint64_t(span.lines) << 32 | uint64_t(span.first_share) << 16 | span.end_share);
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
