// Runs stages on resident threads, which are the *workers*. A *dispatch* is one use of the team, for any
// number of stages. The calling thread posts each stage and waits for its end. If it is on one of the
// team's CPUs, it takes that seat and works too, while that seat's worker sleeps. board.h has the terms.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <vector>

#include "runtime/board.h"
#include "runtime/borrowed.h"
#include "runtime/lines.h"
#include "runtime/lookahead.h"
#include "runtime/thread.h"

namespace intelgemm {

struct Stage {
  const Task* task = nullptr;
  int shares = 0, chunks = 0;
  // Workers prefetch these together, before they follow any pointer: what the caller has just written to
  // describe the task, and the first of the task's data.
  std::array<Lines, 3> description = {};
  Lines input = {};
  int64_t products = 0;             // about how many multiplications it takes, if they are many
  const Lookahead* then = nullptr;  // what threads load once they have run out of work
  bool last = false;                // true only if no stage follows
};

class StageSource {
 public:
  // Null at the end. It is called once the stage before has ended, so it may read that stage's results.
  virtual const Stage* next() = 0;

 protected:
  ~StageSource() = default;
};

// One dispatch at a time: the owner serializes the use of its methods.
class Team {
 public:
  Team(const TeamConfig& config, bool forked);
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  int size() const { return size_; }
  // False where Linux refused to pin a worker.
  bool is_pinned() const { return is_pinned_; }
  void run(StageSource& stages);
  // Replaces what idle workers are loading.
  void suggest(const Lookahead& next, bool wake_sleepers);
  // Returns once none of them can touch what was suggested, so that it may be freed.
  void stop_loading();

 private:
  int caller_seat() const { return config_.seat_at(sched_getcpu()); }
  void lead(int seat, const Stage& stage);
  void join(Ticket ticket, int seat, int own, const Lookahead* then);
  Ticket post(int seat, const Stage& stage);
  void post_nothing(int seat, const Lookahead* then = nullptr);
  bool work_on(Ticket ticket, int seat, int share, bool from_back);
  void help_neighbours(Ticket ticket, int seat, int own);
  void serve(Ticket ticket, int seat);
  void load_ahead(Ticket ticket, int seat);
  bool is_superseded(Ticket ticket) const {
    return notice_.ticket.load(std::memory_order_relaxed).serial() != ticket.serial();
  }

  int64_t spin_ns() const { return displaced_.load(std::memory_order_relaxed) > 0 ? 0 : spin_ns_; }
  bool spin_for_ticket(int seat, Ticket seen) const;
  void worker_loop(int seat);
  void wake_some();
  void dismiss();

  int borrowed_threads() const { return config_.follows_host ? openmp_.max_threads() : size_; }
  void run_alone(const Stage& stage);
  void run_borrowed(const Stage& first, StageSource& rest);

  // All that a worker needs to start, on one line.
  struct alignas(kLinePair) Notice {
    std::atomic<Ticket> ticket{Ticket()};
    std::atomic<const Task*> task{nullptr};
    std::atomic<Lines> reads[4] = {};  // the stage's description and input
    std::atomic<int> caller_seat{-1};
    std::atomic<bool> dismissed{false};
  };
  struct alignas(kLinePair) Seat {
    std::atomic<bool> loading{false};
  };

  const TeamConfig& config_;
  const int size_;
  const OpenMp openmp_;
  const int64_t spin_ns_;
  bool is_pinned_ = true;
  std::atomic<int> displaced_{0};  // workers that the host has taken off their CPUs, so may share one
  BorrowedSeats borrowed_;
  Board board_;
  std::vector<std::atomic<uint32_t>> asleep_;  // packed, since they change only beside a system call
  std::vector<Seat> seats_;
  std::deque<PinnedThread> workers_;
  Notice notice_;
  SharedLookahead next_;
  alignas(kLinePair) uint64_t serial_ = 0;  // the caller's own: reading the notice back would miss
};

}  // namespace intelgemm
