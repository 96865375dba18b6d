// Seats the threads that are borrowed from OpenMP. They are not pinned, so in each dispatch a thread takes a
// seat near where it finds itself. One in a bad place moves to a free core later, and keeps its affinity.
#pragma once

#include "runtime/board.h"
#include "runtime/team_config.h"
#include "runtime/thread.h"
#include "runtime/waiting.h"

namespace intelgemm {

class BorrowedSeats {
 public:
  struct Place {
    int seat;         // -1 for a spare thread, such as the second on a core
    bool shares_cpu;  // with another of the threads
    bool should_move;
  };

  explicit BorrowedSeats(const TeamConfig& config)
      : config_(config),
        seats_(config.openmp ? config.cpus.size() : 0),
        cores_(seats_.size()),
        cpus_(config.openmp ? config.node_of_cpu.size() : 0) {}

  // `dispatch` is a new number each time. The caller, which is thread 0, comes before the others.
  Place take(uint64_t dispatch, int thread, int threads) {
    const int cpu = sched_getcpu(), own = config_.seat_at(cpu), size = int(seats_.size());
    const bool shares_cpu = size_t(cpu) < cpus_.size() && !cpus_[cpu].take(dispatch);
    const bool has_core = own >= 0 && cores_[own].take(dispatch), has_spares = threads > size;
    const bool moves =
        !config_.crowded && (shares_cpu || (own < 0 ? config_.binds : !has_core && !has_spares));
    // The same seat each time is best, as the thread may have loaded that share ahead.
    if (config_.node_ends.size() == 1 && !has_spares) return {thread, shares_cpu, moves};
    if (has_spares && own >= 0 && !has_core) return {-1, shares_cpu, moves};
    return {free_seat_near(cpu, dispatch), shares_cpu, moves};
  }

  // At the end of the dispatch, by when the free cores are known.
  void move_if_needed(uint64_t dispatch, const Place& place) {
    constexpr int64_t kRetryNs = 500'000'000;
    thread_local int64_t next_try_ns = 0;
    if (!place.should_move || (!place.shares_cpu && now_ns() < next_try_ns)) return;
    const Affinity affinity;
    for (size_t seat = 0; seat < cores_.size(); ++seat) {
      if (affinity.allows(config_.cpus[seat]) && cores_[seat].take(dispatch))
        return affinity.move_to(config_.cpus[seat]);
    }
    next_try_ns = now_ns() + kRetryNs;
    if (!place.shares_cpu) return;
    for (size_t cpu = 0; cpu < cpus_.size(); ++cpu)
      if (affinity.allows(int(cpu)) && cpus_[cpu].take(dispatch)) return affinity.move_to(int(cpu));
    stuck_until_ns_.store(next_try_ns, kRelaxed);
  }

  // Two threads that cannot leave one CPU make a region last a few time slices, since OpenMP's barrier spins.
  bool is_stuck() const {
    const int64_t until = stuck_until_ns_.load(kRelaxed);
    return until != 0 && now_ns() < until;
  }

 private:
  // The last dispatch in which it was taken.
  struct alignas(kLinePair) Mark {
    std::atomic<uint64_t> dispatch{0};
    bool take(uint64_t now) { return dispatch.exchange(now, kRelaxed) != now; }
  };
  int free_seat_near(int cpu, uint64_t dispatch) {
    const int size = int(seats_.size());
    const size_t node = size_t(cpu) < cpus_.size() ? size_t(std::max(config_.node_of_cpu[cpu], 0)) : 0;
    const int begin = node ? config_.node_ends[node - 1] : 0, on_node = config_.node_ends[node] - begin;
    const int nearest = std::max(config_.seat_at(cpu) - begin, 0);
    for (int step = 0; step < size; ++step) {
      const int seat = step < on_node ? begin + (nearest + step) % on_node : (begin + step) % size;
      if (seats_[seat].take(dispatch)) return seat;
    }
    return -1;
  }

  const TeamConfig& config_;
  std::vector<Mark> seats_, cores_, cpus_;  // a seat's core may be taken while another thread has the seat
  std::atomic<int64_t> stuck_until_ns_{0};
};

}  // namespace intelgemm
