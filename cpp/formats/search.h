// Quantizes float weights to a few bits, with a scale for each group.
#pragma once

#include <algorithm>
#include <cmath>

#include "base/sizes.h"

namespace intelgemm {

typedef float Tries __attribute__((vector_size(16)));

constexpr int kTriesAtOnce = 4, kTries = 16;

template <class T>
inline T nearest(T x, T lowest, T highest) {
  x = x < lowest ? lowest : x;
  return (x > highest ? highest : x) + 0x1.8p23f - 0x1.8p23f;
}

inline float to_bfloat16(float x) {
  const uint32_t bits = (load<uint32_t>(&x) + 0x8000u) & 0xFFFF0000u;
  return load<float>(&bits);
}

// Writes one group's integers, and returns its scale, or NaN if a weight is not finite. It tries several
// scales, and keeps the one with the least squared error. A scale may be negative, since there is one more
// negative integer than positive. It fits a bfloat16, so a checkpoint of any dtype holds it exactly.
inline float quantize_group(const float* weights, int count, int bits, int8_t* integers) {
  const float lowest = -float(1 << (bits - 1)), highest = -lowest - 1;
  float extreme = 0;
  for (int i = 0; i < count; ++i) {
    if (!std::isfinite(weights[i])) return NAN;
    if (std::fabs(weights[i]) > std::fabs(extreme)) extreme = weights[i];
  }
  std::fill_n(integers, count, 0);
  if (std::fabs(extreme) < 0x1p-110f) return 0;

  // Each lane tries one place for the extreme weight, about the lowest integer. For the integers that gives,
  // least squares has the best scale, and removes products^2 / squares of the error.
  const float unit = 1 / extreme;
  float best = 0, scale = 0;
  for (int first = 0; first < kTries; first += kTriesAtOnce) {
    const Tries places = lowest - 1.0f + (Tries{0, 1, 2, 3} + float(first)) * 0.15f;
    Tries products = {}, squares = {};
    for (int i = 0; i < count; ++i) {
      const float weight = weights[i] * unit;
      const Tries q = nearest(places * weight, Tries{} + lowest, Tries{} + highest);
      products += q * weight;
      squares += q * q;
    }
    for (int lane = 0; lane < kTriesAtOnce; ++lane) {
      const float fitted = products[lane] / squares[lane];
      if (fitted * products[lane] <= best) continue;
      best = fitted * products[lane];
      scale = fitted;
    }
  }
  scale = to_bfloat16(scale * extreme);
  for (int i = 0; i < count; ++i) integers[i] = int8_t(nearest(weights[i] / scale, lowest, highest));
  return scale;
}

}  // namespace intelgemm
