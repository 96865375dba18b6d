// State that a forked child must not inherit: it has none of the parent's threads, and a lock that
// one of them held stays held.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <memory>

#include "base/sizes.h"

namespace intelgemm {

// How many forks lie between the first process that asked and this one.
inline std::atomic<uint64_t>& fork_count() {
  static std::atomic<uint64_t> count{0};
  static const int registered = pthread_atfork(nullptr, nullptr, [] { ++count; });
  (void)registered;
  return count;
}

// A global that a child does inherit, with its `mutex` free and its contents whole. It is never
// destroyed, because layers may outlive static destructors.
template <class T>
T& fork_safe_global() {
  static T* const instance = [] {
    auto lock = [] { fork_safe_global<T>().mutex.lock(); };
    auto unlock = [] { fork_safe_global<T>().mutex.unlock(); };
    pthread_atfork(lock, unlock, unlock);
    return new T;
  }();
  return *instance;
}

// A child abandons the parent's T, which it can neither use nor destroy, and makes its own.
template <class T>
class PerProcess : Uncopyable {
 public:
  ~PerProcess() {
    if (existing()) delete held_.load();
  }

  // This process's T, or null if it has none yet.
  T* existing() const {
    Held* held = held_.load(std::memory_order_acquire);
    return is_current(held) ? &held->value : nullptr;
  }

  // This process's T, which is made from the arguments if there is none yet.
  template <class... Arguments>
  T& get(const Arguments&... arguments) {
    Held* held = held_.load(std::memory_order_acquire);
    if (is_current(held)) return held->value;
    std::unique_ptr<Held> fresh(new Held{.forks = forks_.load(), .value = T(arguments...)});
    if (held_.compare_exchange_strong(held, fresh.get())) return fresh.release()->value;
    return held->value;  // another thread was quicker
  }

 private:
  struct Held {
    uint64_t forks;
    T value;
  };
  bool is_current(const Held* held) const {
    return held && held->forks == forks_.load(std::memory_order_relaxed);
  }

  std::atomic<uint64_t>& forks_ = fork_count();
  std::atomic<Held*> held_{nullptr};
};

}  // namespace intelgemm
