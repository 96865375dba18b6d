#include "formats/search.h"

#include <algorithm>
#include <cmath>

#include "base/sizes.h"

namespace intelgemm {
namespace {

constexpr int kTries = 16;
constexpr int kTriesAtOnce = 4;
typedef float Tries __attribute__((vector_size(kTriesAtOnce * sizeof(float))));

// The nearest integer within the bounds. Beside 1.5 * 2^23, a float's last bit is worth 1.
template <class T>
T nearest(T x, T lowest, T highest) {
  x = x < lowest ? lowest : x;
  return (x > highest ? highest : x) + 0x1.8p23f - 0x1.8p23f;
}

float to_bfloat16(float x) {
  const uint32_t bits = (load<uint32_t>(&x) + 0x8000u) & 0xFFFF0000u;
  return load<float>(&bits);
}

// `extreme` is the weight of the largest magnitude. Each lane tries one place for it, about the lowest
// integer. For the integers that gives, least squares has the best scale, and removes products^2 / squares of
// the error.
float best_scale(const float* weights, int count, float extreme, float lowest, float highest) {
  const float unit = 1 / extreme;
  float most_removed = 0;
  float scale = 0;
  for (int first = 0; first < kTries; first += kTriesAtOnce) {
    const Tries places = lowest - 1.0f + (Tries{0, 1, 2, 3} + float(first)) * 0.15f;
    Tries products = {};
    Tries squares = {};
    for (int i = 0; i < count; ++i) {
      const float weight = weights[i] * unit;
      const Tries q = nearest(places * weight, Tries{} + lowest, Tries{} + highest);
      products += q * weight;
      squares += q * q;
    }
    for (int lane = 0; lane < kTriesAtOnce; ++lane) {
      const float fitted = products[lane] / squares[lane];
      const float removed = fitted * products[lane];
      if (removed <= most_removed) continue;
      most_removed = removed;
      scale = fitted;
    }
  }
  return scale * extreme;
}

}  // namespace

float quantize_group(const float* weights, int count, int bits, int8_t* integers) {
  const float lowest = -float(1 << (bits - 1));
  const float highest = -lowest - 1;
  float extreme = 0;
  for (int i = 0; i < count; ++i) {
    if (!std::isfinite(weights[i])) return NAN;
    if (std::fabs(weights[i]) > std::fabs(extreme)) extreme = weights[i];
  }
  std::fill_n(integers, count, 0);
  if (std::fabs(extreme) < 0x1p-110f) return 0;

  const float scale = to_bfloat16(best_scale(weights, count, extreme, lowest, highest));
  for (int i = 0; i < count; ++i) integers[i] = int8_t(nearest(weights[i] / scale, lowest, highest));
  return scale;
}

}  // namespace intelgemm
