// The cores. Each is a fiber with a clock of its own, in nanoseconds. One fiber runs at a time. Before it
// does something that others could see, it lets those go first whose clocks are earlier.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>

#include "base/sizes.h"
#include "costs.h"

// Saves this fiber's registers on its stack, and goes on from another's.
extern "C" void xeon_switch(char** save, char* to);
asm(".text\n"
    "xeon_switch: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

namespace xeon {

using namespace intelgemm;
using Address = uintptr_t;

constexpr int kStackBytes = 1 << 18;
constexpr int kSavedRegisters = 6;  // by xeon_switch
constexpr int kCacheSets = 4096;
constexpr int kCacheWays = 4;
constexpr int kLoops = 512;     // the load instructions that a core follows
constexpr int kMaxWindow = 64;  // the most misses in flight

// The model uses no library template, since the linker might give it an instrumented copy.
inline double larger(double a, double b) { return a > b ? a : b; }

template <class T>
T* zeroed(size_t count) {
  void* const pages = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  madvise(pages, count * sizeof(T), MADV_HUGEPAGE);
  return static_cast<T*>(pages);
}

// A line in a core's L2.
struct Copy {
  Address line;
  uint32_t version;  // it is stale once the line has a later one
  uint32_t stamp;    // the core's when it was last used
  double ready;
};

// What a core has seen of one load instruction.
struct Loop {
  Address instruction, last;
  intptr_t stride;
  int trust;  // rises while the stride stays the same
};

struct Core {
  int id, cpu, node;
  double now;
  double stores_done, loads_done;  // when the accesses that it did not wait for will have ended
  double misses[kMaxWindow];       // a ring of the times at which its latest misses end
  int latest_miss;
  uint32_t stamp;  // the lines that have entered its L2
  Copy* cache;
  Loop loops[kLoops];
  const void* futex;           // on which it sleeps
  const void* failed_compare;  // the address, if its last atomic operation was one
  int stage_seen;              // the last in which it worked
  double attended;             // in that stage
  bool has_rotated;            // since it last began to quantize a row
  bool is_row_rotated;         // that row
  char *stack, *stack_pointer;
  std::function<void()>* body;
};

inline Core cores[kMaxThreads + 1];  // the first is the caller
inline int core_count = 1;
inline Core* core = cores;  // the one that runs
inline bool is_active;      // only while a pass of the decoder runs does anything cost time
inline Record no_record;
inline Record* record = &no_record;  // of the stage that runs

// The fibers that could run, as a heap by their clocks.
class Waiting {
 public:
  bool has_one_before(double time) const { return size_ > 0 && heap_[0]->now < time; }

  void push(Core* added) {
    int at = size_++;
    for (; at > 0 && heap_[(at - 1) / 2]->now > added->now; at = (at - 1) / 2)
      heap_[at] = heap_[(at - 1) / 2];
    heap_[at] = added;
  }

  Core* pop() {
    if (size_ == 0) {
      std::fputs("every core sleeps\n", stderr);
      std::abort();
    }
    Core* const earliest = heap_[0];
    Core* const last = heap_[--size_];
    int at = 0;
    for (int child = 1; child < size_; child = 2 * at + 1) {
      if (child + 1 < size_ && heap_[child + 1]->now < heap_[child]->now) ++child;
      if (heap_[child]->now >= last->now) break;
      heap_[at] = heap_[child];
      at = child;
    }
    heap_[at] = last;
    return earliest;
  }

 private:
  Core* heap_[kMaxThreads + 1];
  int size_ = 0;
};
inline Waiting waiting;

inline void run_earliest() {
  Core* const from = core;
  core = waiting.pop();
  if (core != from) xeon_switch(&from->stack_pointer, core->stack_pointer);
}

inline void wait_for_turn() {
  if (!waiting.has_one_before(core->now)) return;
  waiting.push(core);
  run_earliest();
}

inline void stall_until(double time) {
  if (time <= core->now) return;
  record->stall += time - core->now;
  core->now = time;
}

inline void wait_for_loads() { stall_until(core->loads_done); }

inline bool is_on_own_stack(Address address) { return address - Address(core->stack) < kStackBytes; }

inline void place_core(Core& placed, int cpu) {
  placed.id = int(&placed - cores);
  placed.cpu = cpu;
  placed.node = xeon_node_of_cpu[cpu];
  placed.stamp = 1 << 20;  // so that an unused copy counts as long evicted
  placed.cache = zeroed<Copy>(kCacheSets * kCacheWays);
}

inline void start_fiber(int cpu, std::function<void()>* body) {
  Core& started = cores[core_count++];
  place_core(started, cpu);
  started.body = body;
  started.stack = static_cast<char*>(
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  started.stack_pointer = started.stack + kStackBytes - kLine;
  // The first switch to it returns into this function.
  reinterpret_cast<void (**)()>(started.stack_pointer)[kSavedRegisters] = [] {
    (*core->body)();
    std::abort();
  };
  waiting.push(&started);
}

}  // namespace xeon
