// Runs stages on resident threads, which are the *workers*. A *dispatch* is one use of the team, for any
// number of stages. The calling thread posts each stage and waits for its end. If it is on one of the
// team's CPUs, it takes that seat and works too, while that seat's worker sleeps. board.h has the terms.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "base/sizes.h"
#include "runtime/board.h"
#include "runtime/borrowed.h"
#include "runtime/lines.h"
#include "runtime/loader.h"
#include "runtime/stage.h"
#include "runtime/team_config.h"
#include "runtime/thread.h"
#include "runtime/upcoming.h"

namespace intelgemm {

// One dispatch at a time: the owner serializes the use of its methods.
class Team : Uncopyable {
 public:
  Team(const TeamConfig& config, bool forked);
  ~Team();

  int size() const { return size_; }
  // False where Linux refused to pin a worker.
  bool is_pinned() const { return is_pinned_; }
  // Runs one dispatch. What `stages` throws passes through, and leaves the team usable.
  void run(StageSource& stages);
  // Replaces what idle workers are loading.
  void suggest(const Lookahead& next);
  // Returns once none of them can touch what was suggested, so that it may be freed.
  void stop_loading();

 private:
  // The caller's part. Its `seat` is -1 if it is on none of the team's CPUs.
  int caller_seat() const { return config_.seat_at(sched_getcpu()); }
  Loader& callers_loader(int seat);
  void run_stages(StageSource& stages);
  void run_unshared(int seat, const Stage& stage);
  void lead(int seat, const Stage& stage);
  void help_until_finished(Ticket ticket, int seat, int first_share);
  void begin_weights(const Stage& stage);
  Ticket post(int seat, const Stage& stage);
  void post_nothing(int seat);
  void end_rehearsals();
  void dismiss();

  // What the caller and the workers both do.
  bool work_on(Ticket ticket, int seat, Loader& loader, int share, bool from_back);
  void work_from(Ticket ticket, int seat, Loader& loader, int share);
  void wake_some();
  int64_t spin_ns() const { return displaced_.load(kRelaxed) > 0 ? 0 : spin_ns_; }

  // A worker's part.
  void worker_loop(int seat);
  void wait_for_ticket(int seat, Ticket seen, std::atomic<uint32_t>& asleep);
  bool spin_for_ticket(int seat, Ticket seen) const;
  void serve(Ticket ticket, int seat);
  void load_ahead(Ticket ticket, int seat);
  bool caller_has(int seat) const { return notice_.caller_seat.load(kRelaxed) == seat; }
  bool is_superseded(Ticket ticket) const {
    return notice_.ticket.load(kRelaxed).serial() != ticket.serial();
  }

  // With threads that are borrowed from OpenMP.
  int borrowed_threads() const { return config_.follows_host ? openmp_.max_threads() : size_; }
  void run_alone(const Stage& stage);
  void run_borrowed(const Stage& first, StageSource& rest);
  std::exception_ptr lead_borrowed(int seat, const Stage& first, StageSource& rest);
  void serve_borrowed(uint64_t dispatch, int threads);

  // All that a worker needs to start is on one line.
  struct alignas(kLinePair) Notice {
    std::atomic<Ticket> ticket{Ticket()};
    std::atomic<const Task*> task{nullptr};
    std::atomic<Lines> reads[4] = {};        // the stage's description and input
    std::atomic<uint64_t> first_weights{0};  // the number of the first that no stage has begun
    std::atomic<int> caller_seat{-1};
    std::atomic<bool> has_weights{false};
    std::atomic<bool> dismissed{false};
    std::atomic<const Task*> rehearsed{nullptr};  // on the next line, since it can wait
  };
  // What a worker does outside a claim, with memory that is not its own.
  enum class Errand : uint8_t { none, rehearsing, loading };
  struct alignas(kLinePair) Worker {
    Worker(const Upcoming& upcoming, int seat, const TeamConfig& config)
        : node_seats(config.seats_of_node_with(seat)),
          loader(upcoming, seat, int(config.cpus.size()), config.lookahead_bytes) {}
    const std::pair<int, int> node_seats;
    alignas(kLine) std::atomic<Errand> errand{Errand::none};
    Loader loader;
  };

  const TeamConfig& config_;
  const int size_;
  const OpenMp openmp_;
  const int64_t spin_ns_;
  const bool can_rest_;
  bool is_pinned_ = true;
  std::atomic<int> displaced_{0};  // workers that the host has taken off their CPUs, so may share one
  BorrowedSeats borrowed_;
  Board board_;
  std::vector<std::atomic<uint32_t>> asleep_;  // packed, since they change only beside a system call
  Upcoming upcoming_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::optional<Loader> callers_loader_;  // the worker whose seat it takes may still be on an errand
  std::deque<PinnedThread> threads_;
  Notice notice_;
  alignas(kLinePair) uint64_t serial_ = 0;  // for the caller alone: reading the notice back would miss
  int loaders_seat_ = -1;                   // the one that `callers_loader_` was made for
  bool has_rehearsals_ = false;             // in this dispatch
};

}  // namespace intelgemm
