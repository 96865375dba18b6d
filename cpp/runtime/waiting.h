// How a thread waits: spinning at first, then giving up its core.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>

namespace intelgemm {

inline int64_t now_ns() {
  using namespace std::chrono;
  return duration_cast<nanoseconds>(steady_clock::now().time_since_epoch()).count();
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Whether `ready` came true within the time. Short waits never read the clock.
template <class Ready>
bool spin_until(int64_t limit_ns, Ready&& ready) {
  for (int64_t start = 0;;) {
    for (int i = 0; i < 64; ++i) {
      if (ready()) return true;
      relax();
    }
    const int64_t now = now_ns();
    if (start == 0) start = now;
    if (now - start >= limit_ns) return false;
  }
}

// For what another thread is about to finish, although it may need this very core to do so.
template <class Ready>
void wait_until(int64_t spin_ns, Ready&& ready) {
  if (spin_until(spin_ns, ready)) return;
  constexpr int64_t kYieldNs = 2'000'000;
  for (const int64_t start = now_ns(); !spin_until(0, ready);) {
    now_ns() - start < kYieldNs ? sched_yield() : usleep(20);
  }
}

inline void sleep_while(std::atomic<uint32_t>& word, uint32_t value) {
  while (word.load() == value) syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, nullptr, nullptr, 0);
}

inline void wake(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
}

}  // namespace intelgemm
