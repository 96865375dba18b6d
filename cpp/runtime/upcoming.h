// The weights of the next few stages, where every thread can read them.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/sizes.h"
#include "runtime/lookahead.h"

namespace intelgemm {

// Each Lookahead gets a number, and is copied into a ring of slots. So a late thread never follows a pointer
// into a program that has ended. Only the thread that leads the team writes, under a sequence lock.
class Upcoming {
 public:
  static constexpr int kSlots = 8;

  // Drops all that is there, and goes on with a chain of weights, which may be null.
  void start(const Lookahead* chain) {
    first_ = end_;
    unpublished_ = chain;
    front_ = chain;
  }
  // Keeps what is published, and lets go of the rest of the chain.
  void detach() {
    unpublished_ = nullptr;
    front_ = nullptr;
  }
  // The first weights that no stage has begun yet, and their number.
  const Lookahead* front() const { return front_; }
  uint64_t first() const { return first_; }
  bool is_empty() const { return first_ == end_; }

  // The stage of `front` begins. Its slot stays for as long as it runs.
  void pop() {
    const bool was_published = first_ < end_;
    front_ = front_->next;
    ++first_;
    if (was_published) return;
    ++end_;
    unpublished_ = front_;
  }
  // Makes the first `count` weights readable, as far as the chain goes.
  void publish(int count = kSlots - 1) {
    while (unpublished_ && end_ < first_ + uint64_t(count)) {
      slots_[end_ % kSlots].write(end_, *unpublished_);
      ++end_;
      unpublished_ = unpublished_->next;
    }
  }

  // Copies the spans of a seat's share alone, into room for kMaxSpans. False if that number is not there.
  bool read(uint64_t number, int seat, int seats, Lookahead& weights, Span* spans) const {
    return slots_[number % kSlots].read(number, seat, seats, weights, spans);
  }

 private:
  // A Lookahead and its spans, packed into atomic words.
  class alignas(kLinePair) Slot {
   public:
    void write(uint64_t number, const Lookahead& weights);
    bool read(uint64_t number, int seat, int seats, Lookahead& weights, Span* spans) const;

   private:
    // The number is 0 while the others are written. Each span takes two words.
    enum { kNumber, kSizes, kLayout, kSpans };

    uint64_t get(int index) const { return words_[index].load(std::memory_order_acquire); }
    void put(int index, uint64_t value) { words_[index].store(value, std::memory_order_release); }
    Span get_span(int index) const;
    void put_span(int index, const Span& span);

    std::atomic<uint64_t> words_[kSpans + 2 * Lookahead::kMaxSpans] = {};
  };

  Slot slots_[kSlots];
  // Only the writer touches these. The numbers [first_, end_) are published.
  alignas(kLinePair) uint64_t first_ = 1;
  uint64_t end_ = 1;
  const Lookahead* front_ = nullptr;
  const Lookahead* unpublished_ = nullptr;
};

}  // namespace intelgemm
