// Runs the stages of a call on resident threads. The calling thread leads: it posts each stage,
// works on it if it sits on one of the team's CPUs, and waits for its end. See board.h.
#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "runtime/board.h"
#include "runtime/lines.h"
#include "runtime/lookahead.h"
#include "runtime/openmp.h"
#include "runtime/thread.h"

namespace intelgemm {

struct TeamConfig {
  std::vector<int> cpus;          // one for each seat
  std::vector<int> seat_of_cpu;   // -1 outside the team. A sibling thread has its core's seat.
  std::vector<int> group_ends;    // seats are grouped by node
  std::vector<int> group_of_cpu;  // -1 on other nodes
  int64_t lookahead_bytes = 0;    // what a thread may load while it waits
  bool crowded = false;           // more threads than CPUs, so spinning only delays the others
  OpenMp openmp;                  // if set, its threads are borrowed and none of ours are started
};

struct Stage {
  static constexpr int kMaxReads = 4;
  const Task* task;
  int shares, chunks;
  const Lookahead* then;        // for threads that have run out of work; may be null
  Lines reads[kMaxReads] = {};  // what the leader has written for the task
};

// One call at a time: the owner serializes the use of its methods.
class Team {
 public:
  Team(const TeamConfig& config, bool forked);
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  int size() const { return size_; }
  void run(const Stage* stages, int count);
  // Replaces what idle workers are loading.
  void suggest(const Lookahead& next, bool wake_sleepers);
  // Returns once none of them can touch what was suggested, so that it may be freed.
  void stop_loading();

 private:
  int caller_seat() const;
  void lead(int seat, const Stage* stages, int count);
  void join(Ticket ticket, int seat, int own, const Lookahead* then);
  Ticket post(int seat, const Stage& stage, bool last);
  bool work_on(Ticket ticket, int seat, int share, bool from_back);
  void help_neighbours(Ticket ticket, int seat, int own);
  void serve(Ticket ticket, int seat);
  void load_ahead(Ticket ticket, int seat);
  bool is_superseded(Ticket ticket) const {
    return notice_.ticket.load(std::memory_order_relaxed).serial() != ticket.serial();
  }

  void reside(int seat);
  void wake_some();
  void dismiss();

  void run_borrowed(const Stage* stages, int count);
  int take_borrowed_seat(uint64_t call);

  // All that a worker needs to start, on one line.
  struct alignas(kLinePair) Notice {
    std::atomic<Ticket> ticket{Ticket()};
    std::atomic<const Task*> task{nullptr};
    std::atomic<Lines> reads[Stage::kMaxReads] = {};
    std::atomic<int> leader_seat{-1};
    std::atomic<bool> dismissed{false};
  };
  struct alignas(kLinePair) Seat {
    std::atomic<bool> loading{false};
    std::atomic<uint64_t> borrowed_for{0};  // the last call in which an OpenMP thread took it
  };

  const TeamConfig& config_;
  const int size_;
  const OpenMp openmp_;
  const int64_t spin_ns_;
  Board board_;
  std::vector<std::atomic<uint32_t>> asleep_;  // packed, since they change only beside a system call
  std::vector<Seat> seats_;
  std::deque<PinnedThread> workers_;
  Notice notice_;
  SharedLookahead next_;
  alignas(kLinePair) uint64_t serial_ = 0;  // the leader's own: reading the notice back would miss
};

}  // namespace intelgemm
