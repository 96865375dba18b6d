// Sums in a fixed order, RMSNorm, and the widening of an embedding's row, at any vector width.
#pragma once

#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// Adds the second half to the first until one value is left. The order is the same at every vector width.
template <int Count>
IG_INLINE float sum_by_halves(const float* values) {
  if constexpr (Count == 1) {
    return values[0];
  } else {
    float sums[Count / 2];
    for (int i = 0; i < Count / 2; ++i) sums[i] = values[i] + values[i + Count / 2];
    return sum_by_halves<Count / 2>(sums);
  }
}

// Term i goes into sum i % 64, and those are added by halves.
template <class V, class TermOf>
IG_INLINE float sum_of(const float* x, int count, TermOf&& term) {
  constexpr int kSums = 64;
  typename V::Floats parts[kSums / V::kLanes] = {};
  int at = 0;
  for (; at + kSums <= count; at += kSums) {
    unroll<kSums / V::kLanes>(
        [&](int i) IG_LAMBDA { parts[i] += term(load<typename V::Floats>(x + at + i * V::kLanes)); });
  }
  float sums[kSums];
  unroll<kSums / V::kLanes>([&](int i) IG_LAMBDA { store(sums + i * V::kLanes, parts[i]); });
  for (int i = 0; at + i < count; ++i) sums[i] += term(typename V::Floats{x[at + i]})[0];
  return sum_by_halves<kSums>(sums);
}

template <class V>
float sum_of_magnitudes(const float* x, int count) {
  return sum_of<V>(x, count, [](auto some) { return decltype(some)(typename V::Words(some) & 0x7FFFFFFFu); });
}

template <class V>
void norm(const float* x, const float* weights, int count, float epsilon, float* out) {
  using Floats = typename V::Floats;
  const float squares = sum_of<V>(x, count, [](Floats some) { return some * some; });
  const float factor = 1.0f / __builtin_sqrtf(squares / float(count) + epsilon);
  int at = 0;
  for (; at + V::kLanes <= count; at += V::kLanes)
    store(out + at, load<Floats>(x + at) * factor * load<Floats>(weights + at));
  for (; at < count; ++at) out[at] = x[at] * factor * weights[at];
}

template <class V>
void widen(const void* x, Dtype dtype, int count, float* out) {
  if (dtype == Dtype::float32) {
    __builtin_memcpy(out, x, size_t(count) * sizeof(float));
    return;
  }
  auto convert = dtype == Dtype::bfloat16 ? V::from_bfloat16 : V::from_float16;
  const auto* halves = static_cast<const uint16_t*>(x);
  int at = 0;
  for (; at + V::kLanes <= count; at += V::kLanes) store(out + at, convert(halves + at));
  uint16_t padded[V::kLanes] = {};
  __builtin_memcpy(padded, halves + at, size_t(count - at) * sizeof(uint16_t));
  const auto rest = convert(padded);
  __builtin_memcpy(out + at, &rest, size_t(count - at) * sizeof(float));
}

}  // namespace
}  // namespace intelgemm
