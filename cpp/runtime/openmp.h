// An OpenMP runtime that is already in the process. libgomp, libiomp5 and libomp all export
// GOMP_parallel, so calling it by address needs no link to any of them and loads no second one.
#pragma once

#include <array>
#include <cstdint>

namespace intelgemm {

class OpenMp {
 public:
  OpenMp() = default;
  // The addresses of GOMP_parallel, omp_get_thread_num and omp_get_num_threads.
  explicit OpenMp(const std::array<uintptr_t, 3>& functions)
      : parallel_(reinterpret_cast<Parallel>(functions[0])),
        thread_number_(reinterpret_cast<int (*)()>(functions[1])),
        thread_count_(reinterpret_cast<int (*)()>(functions[2])) {}

  explicit operator bool() const { return parallel_ != nullptr; }
  int thread_number() const { return thread_number_(); }
  int thread_count() const { return thread_count_(); }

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
};

}  // namespace intelgemm
