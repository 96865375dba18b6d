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

// Spins, and returns whether `ready` came true within the time. The shortest waits never read the clock.
template <class Ready, class Pause = void (&)()>
bool spin_until(int64_t limit_ns, Ready&& ready, Pause&& pause = relax) {
  constexpr int kLooksWithoutClock = 4;
  for (int look = 0; look < kLooksWithoutClock; ++look) {
    if (ready()) return true;
    pause();
  }
  // The clock is read after each look, since a look at a large team's reports takes a while.
  const int64_t start = now_ns();
  while (!ready()) {
    if (now_ns() - start >= limit_ns) return false;
    pause();
  }
  return true;
}

// UMWAIT rests the core until a line is written, or for about 10 us. It needs a CPU that has it, and returns
// at once if `ready` holds. It asks for the lighter of its two states, which wakes within about 0.1 us.
template <class Ready>
void rest_until_written([[maybe_unused]] const void* line, [[maybe_unused]] Ready&& ready) {
#if defined(__x86_64__)
  constexpr uint64_t kTicks = 25'000;
  asm volatile("umonitor %0" : : "r"(line) : "memory");
  if (ready()) return;
  const uint64_t deadline = __builtin_ia32_rdtsc() + kTicks;
  asm volatile("umwait %0"
               :
               : "r"(1u), "a"(uint32_t(deadline)), "d"(uint32_t(deadline >> 32))
               : "cc", "memory");
#endif
}

// Whether `rest` takes any time. Some CPUs have UMONITOR turned off, and their UMWAIT then returns at once.
// Most tries count, since an interrupt can lengthen or shorten any one.
template <class Rest>
bool really_rests(Rest&& rest) {
  constexpr int kTries = 15;
  constexpr int64_t kShortestNs = 1000;
  int rested = 0;
  for (int i = 0; i < kTries; ++i) {
    const int64_t start = now_ns();
    rest();
    if (now_ns() - start >= kShortestNs) ++rested;
  }
  return 2 * rested > kTries;
}

// Spins, then yields, and then naps. It is for what another thread is about to finish, although that thread
// may need this very core to do so.
template <class Ready>
void wait_until(int64_t spin_ns, Ready&& ready) {
  if (spin_until(spin_ns, ready)) return;
  constexpr int64_t kYieldNs = 2'000'000;
  constexpr int kNapUs = 20;
  const int64_t start = now_ns();
  while (!spin_until(0, ready)) {
    if (now_ns() - start < kYieldNs) {
      sched_yield();
    } else {
      usleep(kNapUs);
    }
  }
}

inline void sleep_while(std::atomic<uint32_t>& word, uint32_t value) {
  while (word.load() == value) syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, nullptr, nullptr, 0);
}

inline void wake(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
}

}  // namespace intelgemm
