// Runs stages on resident threads, which are the *workers*. A *dispatch* is one use of the team, for any
// number of stages. The calling thread posts each stage and waits for its end. If it is on one of the
// team's CPUs, it takes that seat and works too, while that seat's worker sleeps. board.h has the terms.
#pragma once

#include <array>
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
  std::vector<int> cpus;         // one for each seat
  std::vector<int> seat_of_cpu;  // -1 outside the team. A sibling thread has its core's seat.
  std::vector<int> node_ends;    // for each of the team's NUMA nodes, the seat after its last
  std::vector<int> node_of_cpu;  // an index into node_ends, or -1 on other nodes
  int64_t lookahead_bytes = 0;   // what a thread may load while it waits
  bool crowded = false;          // more threads than CPUs, so spinning only delays the others
  OpenMp openmp;                 // if set, its threads are borrowed and none of ours are started
};

struct Stage {
  const Task* task = nullptr;
  int shares = 0, chunks = 0;
  // Workers prefetch these together, before they follow any pointer: what the caller has just written to
  // describe the task, and the first of the task's data.
  std::array<Lines, 3> description = {};
  Lines input = {};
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
  void run(StageSource& stages);
  // Replaces what idle workers are loading.
  void suggest(const Lookahead& next, bool wake_sleepers);
  // Returns once none of them can touch what was suggested, so that it may be freed.
  void stop_loading();

 private:
  int caller_seat() const;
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

  void worker_loop(int seat);
  void wake_some();
  void dismiss();

  void run_borrowed(const Stage& first, StageSource& rest);
  int take_borrowed_seat(uint64_t dispatch);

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
    std::atomic<uint64_t> borrowed_for{0};  // the last dispatch in which an OpenMP thread took it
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
  alignas(kLinePair) uint64_t serial_ = 0;  // the caller's own: reading the notice back would miss
};

}  // namespace intelgemm
