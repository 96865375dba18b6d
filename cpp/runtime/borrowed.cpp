#include "runtime/borrowed.h"

#include <algorithm>

#include "runtime/thread.h"
#include "runtime/waiting.h"

namespace intelgemm {

BorrowedSeats::BorrowedSeats(const TeamConfig& config)
    : config_(config),
      seats_(config.openmp ? config.cpus.size() : 0),
      cores_(seats_.size()),
      cpus_(config.openmp ? config.node_of_cpu.size() : 0) {}

BorrowedSeats::Place BorrowedSeats::take(uint64_t dispatch, int thread, int threads) {
  const int cpu = sched_getcpu(), own = config_.seat_at(cpu), size = int(seats_.size());
  const bool shares_cpu = size_t(cpu) < cpus_.size() && !cpus_[size_t(cpu)].take(dispatch);
  const bool has_core = own >= 0 && cores_[size_t(own)].take(dispatch), has_spares = threads > size;
  const bool should_move =
      !config_.crowded && (shares_cpu || (own < 0 ? config_.binds : !has_core && !has_spares));
  // The same seat each time is best, as the thread may have loaded that share ahead.
  if (config_.node_ends.size() == 1 && !has_spares) return {thread, shares_cpu, should_move};
  if (has_spares && own >= 0 && !has_core) return {-1, shares_cpu, should_move};
  return {free_seat_near(cpu, dispatch), shares_cpu, should_move};
}

int BorrowedSeats::free_seat_near(int cpu, uint64_t dispatch) {
  const int size = int(seats_.size());
  const size_t node = size_t(cpu) < cpus_.size() ? size_t(std::max(config_.node_of_cpu[size_t(cpu)], 0)) : 0;
  const int begin = node ? config_.node_ends[node - 1] : 0, on_node = config_.node_ends[node] - begin;
  const int nearest = std::max(config_.seat_at(cpu) - begin, 0);
  for (int step = 0; step < size; ++step) {
    const int seat = step < on_node ? begin + (nearest + step) % on_node : (begin + step) % size;
    if (seats_[size_t(seat)].take(dispatch)) return seat;
  }
  return -1;
}

void BorrowedSeats::move_if_needed(uint64_t dispatch, const Place& place) {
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
  for (size_t cpu = 0; cpu < cpus_.size(); ++cpu) {
    if (affinity.allows(int(cpu)) && cpus_[cpu].take(dispatch)) return affinity.move_to(int(cpu));
  }
  stuck_until_ns_.store(next_try_ns, std::memory_order_relaxed);
}

bool BorrowedSeats::is_stuck() const {
  const int64_t until = stuck_until_ns_.load(std::memory_order_relaxed);
  return until != 0 && now_ns() < until;
}

}  // namespace intelgemm
