// The product's own loads and stores. With -fsanitize=thread the compiler calls a function before each, and
// these stand in for the sanitizer's.
#pragma once

#include "streams.h"

namespace xeon {

constexpr int kTrusted = 2;  // equal strides in a row that make a loop
constexpr int kMostTrust = 8;
constexpr double kRetryNs = 10;
constexpr double kLockedNs = 6;

// Whether this load is one of a loop with a fixed stride. Those overlap. Any other waits for its line, as in
// a search or a chain of pointers.
inline bool is_in_loop(Address instruction, Address address) {
  Loop& loop = core->loops[hash(instruction - Address(&xeon_record_count)) % kLoops];
  if (loop.instruction != instruction)
    loop = {.instruction = instruction, .last = address, .stride = 0, .trust = 0};
  const intptr_t stride = intptr_t(address - loop.last);
  if (stride != 0 && stride == loop.stride) {
    if (loop.trust < kMostTrust) ++loop.trust;
  } else if (loop.trust >= kTrusted) {
    loop.trust -= kTrusted;
  }
  loop.last = address;
  loop.stride = stride;
  return loop.trust >= kTrusted;
}

inline void load(const void* pointer, int bytes, const void* instruction, bool is_atomic = false) {
  const Address address = Address(pointer);
  if (!is_active) return;
  core->now += xeon_costs.access;
  if (is_on_own_stack(address)) return;
  if (bytes == 1 && !is_atomic && arena_of(address) >= 0) return look_ahead(address);
  const bool overlaps = is_in_loop(Address(instruction), address);
  if (is_atomic) {
    if (!overlaps) wait_for_loads();
    wait_for_turn();
    core->failed_compare = nullptr;
  }
  const double done = request(address / kLine, false);
  if (overlaps) {
    core->loads_done = larger(core->loads_done, done);
  } else {
    stall_until(done);
  }
}

inline void store(const void* pointer) {
  if (!is_active) return;
  core->now += xeon_costs.access;
  write(pointer, 1);
}

// The value changes as soon as its line is asked for, and readers then wait until the line shows it.
inline void store_atomically(const void* pointer, bool is_locked) {
  if (!is_active || is_on_own_stack(Address(pointer))) return;
  // After a failed compare, the second try comes before the line is taken away again.
  const bool is_retry = core->failed_compare == pointer;
  core->failed_compare = nullptr;
  if (is_retry) {
    core->now += kRetryNs;
    return;
  }
  wait_for_loads();
  if (is_locked) {
    stall_until(core->stores_done);
    core->now += kLockedNs;
  }
  wait_for_turn();
  write(pointer, 1);
  entry_of(Address(pointer) / kLine, true).visible = core->stores_done;  // stores show in order
  if (is_locked) stall_until(core->stores_done);
}

template <class T>
T exchange(T* at, T value, bool adds) {
  store_atomically(at, true);
  const T old = *at;
  *at = adds ? T(old + value) : value;
  return old;
}

template <class T>
bool compare_exchange(T* at, T* expected, T value) {
  store_atomically(at, true);
  if (*at == *expected) {
    *at = value;
    return true;
  }
  *expected = *at;
  core->failed_compare = at;
  return false;
}

}  // namespace xeon

#define XEON_CALLER __builtin_return_address(0)

#define XEON_PLAIN(bytes)                                                             \
  void __tsan_read##bytes(void* at) { xeon::load(at, bytes, XEON_CALLER); }           \
  void __tsan_unaligned_read##bytes(void* at) { xeon::load(at, bytes, XEON_CALLER); } \
  void __tsan_write##bytes(void* at) { xeon::store(at); }                             \
  void __tsan_unaligned_write##bytes(void* at) { xeon::store(at); }

#define XEON_ATOMIC(name, T)                                                              \
  T name##_load(T* at, int) {                                                             \
    xeon::load(at, sizeof(T), XEON_CALLER, true);                                         \
    return *at;                                                                           \
  }                                                                                       \
  void name##_store(T* at, T value, int order) {                                          \
    xeon::store_atomically(at, order == __ATOMIC_SEQ_CST);                                \
    *at = value;                                                                          \
  }                                                                                       \
  T name##_exchange(T* at, T value, int) { return xeon::exchange(at, value, false); }     \
  T name##_fetch_add(T* at, T value, int) { return xeon::exchange(at, value, true); }     \
  T name##_fetch_sub(T* at, T value, int) { return xeon::exchange(at, T(-value), true); } \
  int name##_compare_exchange_weak(T* at, T* expected, T value, int, int) {               \
    return xeon::compare_exchange(at, expected, value);                                   \
  }                                                                                       \
  int name##_compare_exchange_strong(T* at, T* expected, T value, int, int) {             \
    return xeon::compare_exchange(at, expected, value);                                   \
  }

extern "C" {

XEON_PLAIN(1);
XEON_PLAIN(2);
XEON_PLAIN(4);
XEON_PLAIN(8);
XEON_PLAIN(16);
XEON_ATOMIC(__tsan_atomic8, uint8_t);
XEON_ATOMIC(__tsan_atomic32, uint32_t);
XEON_ATOMIC(__tsan_atomic64, uint64_t);

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_atomic_thread_fence(int) {}
void __tsan_atomic_signal_fence(int) {}
void __tsan_vptr_update(void* at, void*) { xeon::store(at); }

void __tsan_read_range(void* at, size_t bytes) {
  if (!xeon::is_active) return;
  xeon::load(at, 8, XEON_CALLER);
  xeon::read(at, int64_t(bytes));
  xeon::core->now += xeon_costs.access * double(bytes / 32);
}

void __tsan_write_range(void* at, size_t bytes) {
  xeon::store(at);
  xeon::write(at, int64_t(bytes));
}

// The linker sends the product's calls of a function NAME to __wrap_NAME. The original is __real_NAME.
void* __real_memmove(void*, const void*, size_t);
void* __real_memset(void*, int, size_t);

void* __wrap_memmove(void* to, const void* from, size_t bytes) {
  if (xeon::is_active) {
    xeon::read(from, int64_t(bytes));
    xeon::write(to, int64_t(bytes));
    xeon::core->now += 3 + double(bytes) / intelgemm::kLine;
  }
  return __real_memmove(to, from, bytes);
}

void* __wrap_memcpy(void* to, const void* from, size_t bytes) { return __wrap_memmove(to, from, bytes); }

void* __wrap_memset(void* to, int value, size_t bytes) {
  xeon::write(to, int64_t(bytes));
  return __real_memset(to, value, bytes);
}
}
