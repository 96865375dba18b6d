// An OpenMP runtime that is already in the process. libgomp, libiomp5 and libomp all export
// GOMP_parallel, so calling it by address needs no link to any of them and loads no second one.
#pragma once

#include <cstdint>

namespace intelgemm {

class OpenMp {
 public:
  OpenMp() = default;
  OpenMp(uintptr_t gomp_parallel, uintptr_t omp_get_thread_num)
      : parallel_(reinterpret_cast<Parallel>(gomp_parallel)),
        thread_number_(reinterpret_cast<int (*)()>(omp_get_thread_num)) {}

  explicit operator bool() const { return parallel_ != nullptr; }
  int thread_number() const { return thread_number_(); }

  // The runtime may start fewer threads than this.
  template <class Body>
  void parallel(int threads, Body& body) const {
    parallel_([](void* data) { (*static_cast<Body*>(data))(); }, &body, unsigned(threads), 0);
  }

 private:
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  Parallel parallel_ = nullptr;
  int (*thread_number_)() = nullptr;
};

}  // namespace intelgemm
