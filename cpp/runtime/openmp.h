// An OpenMP runtime that is already in the process. libgomp, libiomp5 and libomp all export
// GOMP_parallel, so calling it by address needs no link to any of them and loads no second one.
#pragma once

#include <array>
#include <cstdint>

namespace intelgemm {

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

}  // namespace intelgemm
