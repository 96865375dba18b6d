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
#include <cstdint>
#include <vector>

#include "base/assert.h"
#include "base/sizes.h"

namespace intelgemm {

constexpr int kMaxThreads = 1024;
constexpr int kMaxChunks = 15;
// The caller reads every report, so in a team of more threads than this, neighbours share one.
constexpr int kMaxReports = 48;

constexpr std::memory_order kRelaxed = std::memory_order_relaxed;

// A stage's serial number and sizes, in one word.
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

// The seat's share, or if it has none, that of the next seat that has one.
// Fewer shares than threads are spread evenly over the seats, and so over the nodes.
constexpr int first_share_from(int seat, int seats, int shares) {
  return (seat * shares + seats - 1) / seats;
}
constexpr bool owns_a_share(int seat, int seats, int shares) {
  return first_share_from(seat, seats, shares) != first_share_from(seat + 1, seats, shares);
}

// A *cursor* for each share counts the chunks that are claimed from its front and from its back. A report
// counts the chunks that are done. Both are a word with the serial number above 16 bits of counts.
class Board {
 public:
  explicit Board(int seats)
      : seats_per_report_(int(ceil_div(seats, kMaxReports))),
        cursors_(size_t(seats)),
        reports_(size_t(ceil_div(seats, seats_per_report_))) {}

  // Takes a chunk of the share, and returns its index. Returns -1 if none is left, or the stage is over.
  int claim(Ticket ticket, int share, bool from_back) {
    std::atomic<uint64_t>& cursor = cursors_[share].word;
    uint64_t old = cursor.load(kRelaxed);
    while (old >> kCountBits <= ticket.serial()) {
      const uint64_t current = for_stage(old, ticket);
      const int front = current / kOneFromFront & 0xFF;
      const int back = current & 0xFF;
      if (front + back >= ticket.chunks()) break;
      if (cursor.compare_exchange_weak(old, current + (from_back ? kOneFromBack : kOneFromFront), kRelaxed))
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

  // Whether all the chunks are reported. The loads are independent, so their misses overlap.
  bool finished(Ticket ticket) const {
    int chunks = 0;
    for (const Slot& report : reports_)
      chunks += int(for_stage(report.word.load(std::memory_order_acquire), ticket) & kCountMask);
    INTELGEMM_ASSERT(chunks <= ticket.shares() * ticket.chunks());
    return chunks == ticket.shares() * ticket.chunks();
  }

 private:
  static constexpr int kCountBits = 16;
  static constexpr uint64_t kCountMask = (1 << kCountBits) - 1;
  static constexpr uint64_t kOneFromBack = 1;
  static constexpr uint64_t kOneFromFront = 1 << 8;

  struct alignas(kLinePair) Slot {
    std::atomic<uint64_t> word{0};
  };

  // The word as this stage sees it: what another stage left counts as zero.
  static uint64_t for_stage(uint64_t word, Ticket ticket) {
    return word >> kCountBits == ticket.serial() ? word : ticket.serial() << kCountBits;
  }

  const int seats_per_report_;
  std::vector<Slot> cursors_;
  std::vector<Slot> reports_;
};

class Loader;

// The run of chunks that a thread takes from one share.
class Claim {
 public:
  // The only chunk of a stage that needs no sharing out.
  Claim(Ticket ticket, Loader& loader) : loader_(loader), ticket_(ticket) {}
  // Claims a first chunk. If there was none left, `taken` is 0.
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
  // Claims a further chunk of the share. Returns false if there is none.
  bool next() {
    if (!board_) return false;
    chunk_ = board_->claim(ticket_, share_, from_back_);
    if (chunk_ < 0) return false;
    ++taken_;
    return true;
  }

 private:
  Board* board_ = nullptr;
  Loader& loader_;
  Ticket ticket_;
  int share_ = 0;
  int chunk_ = 0;
  bool from_back_ = false;
  bool is_callers_ = false;
  int taken_ = 1;
};

// Where chunk `index` starts in a share of `length`. What is left halves with each chunk, so that the
// owner makes few claims and the last ones are small. With many chunks it halves with every second one.
constexpr int64_t chunk_start(int64_t length, int index, int chunks) {
  if (index >= chunks) return length;
  if (chunks <= 8) return length - (length >> index);
  const int halvings = index / 2;
  const int64_t start = length - (length >> halvings);
  return index % 2 == 0 ? start : start + (length >> (halvings + 2));
}

// The part [first, end) of a share that is the claimed chunk.
struct ChunkRange {
  int64_t first;
  int64_t end;
};
inline ChunkRange chunk_range(int64_t share_first, int64_t share_end, const Claim& claim) {
  const int64_t length = share_end - share_first;
  return {.first = share_first + chunk_start(length, claim.chunk(), claim.chunks()),
          .end = share_first + chunk_start(length, claim.chunk() + 1, claim.chunks())};
}

// The work of a stage.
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
