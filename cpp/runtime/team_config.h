// Where a team's threads sit, and whose they are: ours, or an OpenMP runtime's.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

namespace intelgemm {

// An OpenMP runtime that is already in the process. libgomp, libiomp5 and libomp all export
// GOMP_parallel, so calling it by address needs no link to any of them and loads no second one.
class OpenMp {
 public:
  using Functions = std::array<uintptr_t, 4>;

  OpenMp() = default;
  // The addresses of GOMP_parallel, omp_get_thread_num, omp_get_num_threads and omp_get_max_threads.
  explicit OpenMp(const Functions& functions)
      : parallel_(reinterpret_cast<Parallel>(functions[0])),
        thread_number_(reinterpret_cast<int (*)()>(functions[1])),
        thread_count_(reinterpret_cast<int (*)()>(functions[2])),
        max_threads_(reinterpret_cast<int (*)()>(functions[3])) {}

  explicit operator bool() const { return parallel_ != nullptr; }
  int thread_number() const { return thread_number_(); }
  int thread_count() const { return thread_count_(); }
  int max_threads() const { return max_threads_(); }

  // The runtime may start fewer threads than this.
  template <class Body>
  void parallel(int threads, Body& body) const {
    parallel_([](void* data) { (*static_cast<Body*>(data))(); }, &body, unsigned(threads), 0);
  }

 private:
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  Parallel parallel_ = nullptr;
  int (*thread_number_)() = nullptr;
  int (*thread_count_)() = nullptr;
  int (*max_threads_)() = nullptr;
};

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
    const int first = end == node_ends.begin() ? 0 : end[-1];
    return {first, *end};
  }
  int seat_at(int cpu) const { return size_t(cpu) < seat_of_cpu.size() ? seat_of_cpu[cpu] : -1; }
};

}  // namespace intelgemm
