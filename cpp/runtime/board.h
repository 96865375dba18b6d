// How threads divide one stage among themselves, with one cache line for each writer.
//
// A *stage* is work that must all be done before the next stage starts. It is cut into *shares*, at most
// one for each thread, and each share into *chunks*. A *seat* is a thread's place in the team, from 0 up.
//
// The calling thread announces a stage with a *ticket*. A share's owner claims its chunks from the front,
// and any thread that has finished claims them from the back. Each thread then reports how many chunks it
// did. The stage is over when the reports add up, so it never waits for a thread that holds no chunk.
// A thread may touch the stage's data only between a claim and its report: one that wakes too late
// finds nothing to claim.
//
// Every word carries the stage's serial number, so nothing is reset between stages.
#pragma once

#include <atomic>
#include <vector>

#include "base/assert.h"
#include "base/sizes.h"

namespace intelgemm {

constexpr int kMaxThreads = 1024, kMaxChunks = 15;
// The caller reads every report, so in a team of more threads than this, neighbours share one.
constexpr int kMaxReports = 48;

constexpr std::memory_order kRelaxed = std::memory_order_relaxed;

class Ticket {
 public:
  Ticket() = default;
  Ticket(uint64_t serial, int shares, int chunks, bool last)
      : bits_(serial << 16 | uint64_t(shares) << 5 | uint64_t(chunks) << 1 | last) {
    INTELGEMM_ASSERT(0 <= shares && shares <= kMaxThreads && 0 <= chunks && chunks <= kMaxChunks);
  }
  uint64_t serial() const { return bits_ >> 16; }
  int shares() const { return bits_ >> 5 & 0x7FF; }
  int chunks() const { return bits_ >> 1 & 0xF; }
  bool last() const { return bits_ & 1; }  // of its dispatch

 private:
  uint64_t bits_ = 0;
};

// Fewer shares than threads are spread evenly over the seats, and so over the nodes.
constexpr int first_share_from(int seat, int seats, int shares) {
  return (seat * shares + seats - 1) / seats;
}
constexpr bool owns_a_share(int seat, int seats, int shares) {
  return first_share_from(seat, seats, shares) != first_share_from(seat + 1, seats, shares);
}

class Board {
 public:
  explicit Board(int seats)
      : seats_per_report_(int(ceil_div(seats, kMaxReports))),
        cursors_(size_t(seats)),
        reports_(size_t(ceil_div(seats, seats_per_report_))) {}

  // A chunk of the share, or -1.
  int claim(Ticket ticket, int share, bool from_back) {
    std::atomic<uint64_t>& cursor = cursors_[share].word;
    for (uint64_t old = cursor.load(kRelaxed); old >> 16 <= ticket.serial();) {
      const uint64_t current = for_stage(old, ticket);
      const int front = current >> 8 & 0xFF, back = current & 0xFF;
      if (front + back >= ticket.chunks()) break;
      if (cursor.compare_exchange_weak(old, current + (from_back ? 1 : 1 << 8), kRelaxed))
        return from_back ? ticket.chunks() - 1 - back : front;
    }
    return -1;
  }

  void report(Ticket ticket, int seat, int chunks) {
    std::atomic<uint64_t>& total = reports_[seat / seats_per_report_].word;
    uint64_t old = total.load(kRelaxed);
    auto added = [&] { return for_stage(old, ticket) + uint64_t(chunks); };
    if (seats_per_report_ == 1) return total.store(added(), std::memory_order_release);
    while (!total.compare_exchange_weak(old, added(), std::memory_order_release, kRelaxed)) {
    }
  }

  // The loads are independent, so their misses overlap.
  bool finished(Ticket ticket) const {
    int chunks = 0;
    for (const Slot& report : reports_)
      chunks += int(for_stage(report.word.load(std::memory_order_acquire), ticket) & 0xFFFF);
    INTELGEMM_ASSERT(chunks <= ticket.shares() * ticket.chunks());
    return chunks == ticket.shares() * ticket.chunks();
  }

 private:
  struct alignas(kLinePair) Slot {
    std::atomic<uint64_t> word{0};
  };
  static uint64_t for_stage(uint64_t word, Ticket ticket) {
    return word >> 16 == ticket.serial() ? word : ticket.serial() << 16;
  }

  const int seats_per_report_;
  std::vector<Slot> cursors_, reports_;
};

class Loader;

// The run of chunks that a thread takes from one share.
class Claim {
 public:
  // The only chunk of a stage that needs no sharing out.
  Claim(Ticket ticket, Loader& loader) : loader_(loader), ticket_(ticket) {}
  Claim(Board& board, Ticket ticket, Loader& loader, int share, bool from_back)
      : board_(&board), loader_(loader), ticket_(ticket), share_(share), from_back_(from_back), taken_(0) {
    next();
  }

  // No other stage that the team has run, or will run, has this number. It is never 0.
  uint64_t serial() const { return ticket_.serial(); }
  Loader& loader() const { return loader_; }
  int share() const { return share_; }
  int chunk() const { return chunk_; }
  int chunks() const { return ticket_.chunks(); }
  int taken() const { return taken_; }
  bool is_taken_over() const { return from_back_; }
  // The caller has no time to load its share between calls, so that share is the one most often taken over.
  bool is_callers() const { return is_callers_; }
  void mark_as_callers() { is_callers_ = true; }
  bool next() {
    if (!board_ || (chunk_ = board_->claim(ticket_, share_, from_back_)) < 0) return false;
    ++taken_;
    return true;
  }

 private:
  Board* board_ = nullptr;
  Loader& loader_;
  Ticket ticket_;
  int share_ = 0, chunk_ = 0;
  bool from_back_ = false, is_callers_ = false;
  int taken_ = 1;
};

// Where chunk `index` starts in a share of `length`. What is left halves with each chunk, so that the
// owner makes few claims and the last ones are small. With many chunks it halves with every second one.
constexpr int64_t chunk_start(int64_t length, int index, int chunks) {
  if (index >= chunks) return length;
  if (chunks <= 8) return length - (length >> index);
  return length - (length >> index / 2) + (index % 2 ? length >> (index / 2 + 2) : 0);
}

class Task {
 public:
  // Does the claimed chunk, and every further one that `claim.next()` gives. Must not throw.
  virtual void run(int seat, Claim& claim) const = 0;
  // Looks up what the seat will need first, so that it is in the cache. The stages before may still be
  // running, and this one too. So it reads only what is fixed for the whole dispatch, and prefetches all
  // else.
  virtual void rehearse(int /* seat */) const {}
  virtual const char* name() const = 0;

 protected:
  ~Task() = default;
};

}  // namespace intelgemm
