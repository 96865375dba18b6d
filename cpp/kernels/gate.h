// The gated MLP's activations. They use only +, -, * and /, so every family gives the same bits.
#pragma once

#include "kernels/vectors.h"

namespace intelgemm {
namespace {

template <class Floats, int Count>
IG_INLINE Floats polynomial(Floats x, const float (&highest_first)[Count]) {
  Floats y = Floats{} + highest_first[0];
  for (int i = 1; i < Count; ++i) y = y * x + highest_first[i];
  return y;
}

// 2^n * e^r with |r| <= ln(2) / 2, clamped to where the result is a normal number.
template <class V>
IG_INLINE typename V::Floats exponential(typename V::Floats x) {
  using Floats = typename V::Floats;
  const Floats limit = Floats{} + 87.0f;
  x = x < limit ? x : limit;
  x = x > -limit ? x : -limit;
  const auto n = V::round(x * 1.44269504f);
  const Floats whole = __builtin_convertvector(n, Floats);
  const Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln(2) in two parts
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  return polynomial(r, kTaylor) * Floats((n + 127) << 23);
}

template <class V, Activation A>
IG_INLINE typename V::Floats activate(typename V::Floats x) {
  if constexpr (A == Activation::silu) {
    return x / (1.0f + exponential<V>(-x));
  } else if constexpr (A == Activation::sigmoid) {
    return 1.0f / (1.0f + exponential<V>(-x));
  } else if constexpr (A == Activation::gelu_tanh) {
    return x / (1.0f + exponential<V>(x * (x * x * -0.0713548163f - 1.59576912f)));
  } else {
    // The normal distribution's tail by Abramowitz and Stegun 7.1.26, good to 1e-7.
    constexpr float kTail[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0.0f};
    const auto t = 1.0f / (1.0f + (x < 0.0f ? -x : x) * 0.231641888f);
    const auto tail = polynomial(t, kTail) * exponential<V>(x * x * -0.5f) * 0.5f;
    return x * (x < 0.0f ? tail : 1.0f - tail);
  }
}

template <class V>
void exponentials(float* x, int count) {
  for (int i = 0; i < count; i += V::kLanes) store(x + i, exponential<V>(load<typename V::Floats>(x + i)));
}

template <class V>
IG_INLINE void gate_clamped(const float* gates, const float* up, int count, Gating gating, float* out) {
  using Floats = typename V::Floats;
  const Floats limit = Floats{} + gating.limit;
  for (int at = 0; at < count; at += V::kLanes) {
    Floats x = load<Floats>(gates + at);
    Floats y = load<Floats>(up + at);
    x = x > limit ? limit : x;
    y = y > limit ? limit : y < -limit ? -limit : y;
    store(out + at, x / (1.0f + exponential<V>(x * -gating.steepness)) * (y + 1.0f));
  }
}

// All three arrays reach to the next multiple of 16 after `count`.
template <class V>
void gate(const float* gates, const float* up, int count, Gating gating, float* out) {
  using Floats = typename V::Floats;
  if (gating.activation == Activation::clamped) return gate_clamped<V>(gates, up, count, gating, out);
  specialize<Activation::silu, Activation::gelu, Activation::gelu_tanh, Activation::sigmoid>(
      gating.activation, [&](auto activation) {
        for (int at = 0; at < count; at += V::kLanes)
          store(out + at, activate<V, activation.value>(load<Floats>(gates + at)) * load<Floats>(up + at));
      });
}

}  // namespace
}  // namespace intelgemm
