// Where a team's threads sit, and whose they are.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "runtime/openmp.h"

namespace intelgemm {

struct TeamConfig {
  std::vector<int> cpus;         // one for each seat
  std::vector<int> seat_of_cpu;  // -1 outside the team. A sibling thread has its core's seat.
  std::vector<int> node_ends;    // for each of the team's NUMA nodes, the seat after its last
  std::vector<int> node_of_cpu;  // an index into node_ends, or -1 on other nodes
  int64_t lookahead_bytes = 0;   // what a thread may load while it waits
  bool crowded = false;          // more threads than CPUs, so spinning only delays the others
  OpenMp openmp;                 // if set, its threads are borrowed and none of ours are started
  bool follows_host = false;     // a parallel region has as many threads as the host's have at the time
  bool binds = false;            // the weights are bound to the seats' nodes

  // The first seat of a seat's node, and the one after its last.
  std::pair<int, int> seats_of_node_with(int seat) const {
    const auto end = std::upper_bound(node_ends.begin(), node_ends.end(), seat);
    return {end == node_ends.begin() ? 0 : end[-1], *end};
  }
  int seat_at(int cpu) const { return size_t(cpu) < seat_of_cpu.size() ? seat_of_cpu[size_t(cpu)] : -1; }
};

}  // namespace intelgemm
