// What the product asks of the CPU and of Linux, answered by the model: its kernels, threads, clock and
// sleeps, and where memory lies.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>

#include <string>
#include <utility>
#include <vector>

#include "kernels.h"
#include "runtime/cpu.h"
#include "runtime/thread.h"

namespace xeon {

constexpr double kPauseNs = 50;
constexpr double kClockNs = 20;
constexpr double kSystemCallNs = 1000;
constexpr double kWakeNs = 30'000;
constexpr Kernels kAmxKernels = kernels<true>();
constexpr Kernels kVnniKernels = kernels<false>();

inline double real_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return double(time.tv_sec % 100'000) * 1e9 + double(time.tv_nsec);  // small enough to stay exact
}

inline void pause() {
  if (!is_active) return;
  wait_for_loads();
  core->now += kPauseNs;
  wait_for_turn();
}

inline void bind(Address start, Address bytes, const uint64_t* node_mask) {
  for (Address at = start; at < start + bytes; at += 1 << 21)
    binding_of(at) = int8_t(1 + __builtin_ctzl(*node_mask));
}

inline void futex(const uint32_t* word, int operation, uint32_t value) {
  if (!is_active) return;
  if (operation == FUTEX_WAIT_PRIVATE) {
    if (*word != value) return;
    core->futex = word;
    return run_earliest();
  }
  core->now += kSystemCallNs;
  for (Core* sleeper = cores; sleeper != cores + core_count; ++sleeper) {
    if (sleeper->futex != word) continue;
    sleeper->futex = nullptr;
    sleeper->now = core->now + kWakeNs;
    waiting.push(sleeper);
  }
}

}  // namespace xeon

// In the place of runtime/cpu.cpp and runtime/thread.cpp.
namespace intelgemm {

const std::vector<Family>& families() {
  static const std::vector<Family> all = {{"amx", kAmxLimits, &xeon::kAmxKernels},
                                          {"vnni", kAvx512Limits, &xeon::kVnniKernels}};
  return all;
}
const Kernels& kernels_named(const std::string& family) {
  return family == "amx" ? xeon::kAmxKernels : xeon::kVnniKernels;
}
std::string refusal(const std::string&) { return ""; }
const char* umwait_refusal() { return "the model lacks UMWAIT"; }
void assume_emulated_xeon() {}
void try_threads(int) {}
Affinity::Affinity() {}
void Affinity::move_to(int) const {}
PinnedThread::PinnedThread(const std::vector<int>& cpus, std::function<void()> body)
    : body_(std::move(body)), is_pinned_(true) {
  xeon::start_fiber(cpus.at(0), &body_);
}

}  // namespace intelgemm

extern "C" {

// hooks.h puts these in the place of instructions.
void xeon_pause() { xeon::pause(); }
void xeon_prefetch(const void* address, bool writes) { xeon::prefetch(xeon::Address(address), writes); }

int __wrap_sched_getcpu() { return xeon::core->cpu; }

int __wrap_sched_yield() {
  xeon::pause();
  return 0;
}

int __wrap_usleep(unsigned us) {
  xeon::core->now += 1e3 * us;
  xeon::pause();
  return 0;
}

// std::chrono::steady_clock::now
int64_t __wrap__ZNSt6chrono3_V212steady_clock3nowEv() {
  if (!xeon::is_active) return int64_t(xeon::real_ns());
  xeon::wait_for_loads();
  xeon::core->now += xeon::kClockNs;
  return int64_t(xeon::core->now);
}

long __real_syscall(long number, long, long, long, long, long, long);
long __wrap_syscall(long number, long a, long b, long c, long d, long e, long f) {
  if (number == SYS_mbind) {
    xeon::bind(xeon::Address(a), xeon::Address(b), reinterpret_cast<const uint64_t*>(d));
  } else if (number == SYS_futex) {
    xeon::futex(reinterpret_cast<const uint32_t*>(a), int(b), uint32_t(c));
  } else {
    return __real_syscall(number, a, b, c, d, e, f);
  }
  return 0;
}
}
