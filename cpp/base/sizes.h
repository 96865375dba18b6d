// Sizes, arithmetic on them, access at any alignment, and a base for objects that others point to.
#pragma once

#include <cstddef>
#include <cstdint>

namespace intelgemm {

constexpr int kLine = 64;             // the bytes of a cache line
constexpr int kLinePair = 2 * kLine;  // Intel cores fetch lines in pairs, so writers keep this far apart

constexpr int kLineFloats = kLine / sizeof(float);
constexpr int64_t kFloatBytes = sizeof(float);

struct Uncopyable {
  Uncopyable() = default;
  Uncopyable(const Uncopyable&) = delete;
  Uncopyable& operator=(const Uncopyable&) = delete;
};

// Each file gets its own copies, because kernel files are compiled for wider instruction sets.
namespace {
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
[[gnu::always_inline]] inline T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
[[gnu::always_inline]] inline void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}
}  // namespace

// The types that rows come in.
// Numba's disk caches hold these numbers, so they never change.
enum class Dtype : uint8_t { float32, bfloat16, float16, int8 };
constexpr const char* kDtypeNames[] = {"float32", "bfloat16", "float16"};  // int8 is only for given rows

namespace {
constexpr int size_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : dtype == Dtype::int8 ? 1 : 2; }
}  // namespace

}  // namespace intelgemm
