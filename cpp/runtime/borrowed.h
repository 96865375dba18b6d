// Seats the threads that are borrowed from OpenMP. They are not pinned, so in each dispatch a thread takes a
// seat near where it finds itself. One in a bad place moves to a free core later, and keeps its affinity.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "base/sizes.h"
#include "runtime/team_config.h"

namespace intelgemm {

class BorrowedSeats {
 public:
  struct Place {
    int seat = -1;            // -1 for a spare thread, such as the second on a core
    bool shares_cpu = false;  // with another of the threads
    bool should_move = false;
  };

  explicit BorrowedSeats(const TeamConfig& config);

  // Seats the calling thread. `dispatch` is a new number each time. The caller, which is thread 0, comes
  // before the others.
  Place take(uint64_t dispatch, int thread, int threads);
  // Call it at the end of the dispatch, by when the free cores are known.
  void move_if_needed(uint64_t dispatch, const Place& place);
  // Whether two threads lately could not leave one CPU. They make a region last a few time slices, since
  // OpenMP's barrier spins.
  bool is_stuck() const;

 private:
  // Something that one thread may take in each dispatch.
  struct alignas(kLinePair) Mark {
    std::atomic<uint64_t> last_dispatch{0};
    bool take(uint64_t dispatch);
  };

  int take_seat_near(int cpu, uint64_t dispatch);

  const TeamConfig& config_;
  std::vector<Mark> seats_;
  std::vector<Mark> cores_;  // by seat. A seat's core may be taken while another thread has the seat.
  std::vector<Mark> cpus_;
  std::atomic<int64_t> stuck_until_ns_{0};
};

}  // namespace intelgemm
