#include "runtime/borrowed.h"

#include <sched.h>

#include <algorithm>

#include "runtime/board.h"
#include "runtime/thread.h"
#include "runtime/waiting.h"

namespace intelgemm {
namespace {

constexpr int64_t kRetryNs = 500'000'000;  // after a search for a free core has failed

}  // namespace

bool BorrowedSeats::Mark::take(uint64_t dispatch) {
  return last_dispatch.exchange(dispatch, kRelaxed) != dispatch;
}

BorrowedSeats::BorrowedSeats(const TeamConfig& config)
    : config_(config),
      seats_(config.openmp ? config.cpus.size() : 0),
      cores_(seats_.size()),
      cpus_(config.openmp ? config.node_of_cpu.size() : 0) {}

BorrowedSeats::Place BorrowedSeats::take(uint64_t dispatch, int thread, int threads) {
  const int cpu = sched_getcpu();
  const int core = config_.seat_at(cpu);
  const bool is_in_team = core >= 0;
  const bool has_spares = threads > int(seats_.size());

  Place place;
  if (size_t(cpu) < cpus_.size()) place.shares_cpu = !cpus_[cpu].take(dispatch);
  bool shares_core = false;
  if (is_in_team) shares_core = !cores_[core].take(dispatch);
  const bool is_misplaced = is_in_team ? shares_core && !has_spares : config_.binds;
  place.should_move = !config_.crowded && (place.shares_cpu || is_misplaced);

  if (config_.node_ends.size() == 1 && !has_spares) {
    place.seat = thread;  // the same seat each time is best, as the thread may have loaded that share ahead
  } else if (has_spares && shares_core) {
    place.seat = -1;
  } else {
    place.seat = take_seat_near(cpu, dispatch);
  }
  return place;
}

// Tries the seats of the CPU's node, from the CPU's own on, and then all the others. Returns -1 if none is
// free.
int BorrowedSeats::take_seat_near(int cpu, uint64_t dispatch) {
  const int seats = int(seats_.size());
  const size_t node = size_t(cpu) < cpus_.size() ? size_t(std::max(config_.node_of_cpu[cpu], 0)) : 0;
  const int first = node > 0 ? config_.node_ends[node - 1] : 0;
  const int on_node = config_.node_ends[node] - first;
  const int nearest = std::max(config_.seat_at(cpu) - first, 0);
  for (int step = 0; step < seats; ++step) {
    const int seat = step < on_node ? first + (nearest + step) % on_node : (first + step) % seats;
    if (seats_[seat].take(dispatch)) return seat;
  }
  return -1;
}

void BorrowedSeats::move_if_needed(uint64_t dispatch, const Place& place) {
  thread_local int64_t next_try_ns = 0;
  if (!place.should_move) return;
  if (!place.shares_cpu && now_ns() < next_try_ns) return;
  const Affinity affinity;
  for (size_t seat = 0; seat < cores_.size(); ++seat) {
    const int cpu = config_.cpus[seat];
    if (affinity.allows(cpu) && cores_[seat].take(dispatch)) return affinity.move_to(cpu);
  }
  next_try_ns = now_ns() + kRetryNs;

  // No core of the team is free. For a thread that shares its CPU, any other CPU is still better.
  if (!place.shares_cpu) return;
  for (int cpu = 0; cpu < int(cpus_.size()); ++cpu) {
    if (affinity.allows(cpu) && cpus_[cpu].take(dispatch)) return affinity.move_to(cpu);
  }
  stuck_until_ns_.store(next_try_ns, kRelaxed);
}

bool BorrowedSeats::is_stuck() const {
  const int64_t until = stuck_until_ns_.load(kRelaxed);
  return until != 0 && now_ns() < until;
}

}  // namespace intelgemm
