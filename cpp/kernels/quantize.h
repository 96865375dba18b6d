// Rows of floats to int8, at any vector width.
#pragma once

#include "kernels/vectors.h"

namespace intelgemm {
namespace {

template <class V, Dtype D>
IG_INLINE typename V::Floats load_floats(const uint8_t* from) {
  if constexpr (D == Dtype::float16) return V::from_float16(from);
  return load<typename V::Floats>(from);
}

// Without its sign, a float orders as an integer does, and NaN and infinity come out on top.
template <class Vector, class Lane>
Lane largest_bits(const uint8_t* x, int64_t bytes, Lane magnitude) {
  constexpr int64_t kStep = 2 * sizeof(Vector);
  Vector best[2] = {};
  auto take = [&](const uint8_t* from) IG_LAMBDA {
    unroll<2>([&](int i) IG_LAMBDA {
      Vector bits = load<Vector>(from + i * sizeof(Vector)) & magnitude;
      best[i] = bits > best[i] ? bits : best[i];
    });
  };
  if (bytes >= kStep) {
    for (int64_t at = 0; at < bytes - kStep; at += kStep) take(x + at);
    take(x + bytes - kStep);
  } else {
    uint8_t padded[kStep] = {};
    __builtin_memcpy(padded, x, size_t(bytes));
    take(padded);
  }
  Lane lanes[sizeof(Vector) / sizeof(Lane)];
  store(lanes, best[0] > best[1] ? best[0] : best[1]);
  Lane largest = 0;
  for (Lane lane : lanes) largest = lane > largest ? lane : largest;
  return largest;
}

template <class V>
float amax(const void* x, Dtype dtype, int64_t count) {
  auto* bytes = static_cast<const uint8_t*>(x);
  if (dtype == Dtype::float32) {
    int32_t bits = largest_bits<typename V::Ints, int32_t>(bytes, 4 * count, INT32_MAX);
    return load<float>(&bits);
  }
  int16_t bits[V::kLanes] = {largest_bits<typename V::Shorts, int16_t>(bytes, 2 * count, INT16_MAX)};
  return (dtype == Dtype::bfloat16 ? V::from_bfloat16(bits) : V::from_float16(bits))[0];
}

// Takes a line of results at a time.
template <class V, Dtype D, Second S>
void quantize_as(const uint8_t* x, int count, float factor, int8_t* q, int8_t* second) {
  auto quantize_line = [&](const uint8_t* from, int at) IG_LAMBDA {
    for (int part = 0; part < kLine; part += V::kBytes) {
      typename V::Floats values[4];
      typename V::Ints whole[4];
      [[maybe_unused]] typename V::Ints rest[4];
      // Bfloat16 widens in half the steps if the values may change places until they are stored.
      constexpr bool kShuffled = D == Dtype::bfloat16;
      if constexpr (kShuffled) {
        unroll<2>([&](int i)
                      IG_LAMBDA { V::unpack_bfloat16(from + 2 * part + i * V::kBytes, values + 2 * i); });
      } else {
        unroll<4>([&](int i) IG_LAMBDA {
          values[i] = load_floats<V, D>(from + (part + i * V::kLanes) * size_of(D));
        });
      }
      unroll<4>([&](int i) IG_LAMBDA {
        auto scaled = values[i] * factor;
        whole[i] = V::round(scaled);
        if constexpr (S == Second::residual) {
          rest[i] = V::round((scaled - __builtin_convertvector(whole[i], typename V::Floats)) * 254.0f);
        } else if constexpr (S == Second::high) {
          rest[i] = (whole[i] + 128) >> 8;
          whole[i] -= rest[i] * 256;
        }
      });
      V::store_bytes(q + at + part, whole, kShuffled);
      if constexpr (S != Second::nothing) V::store_bytes(second + at + part, rest, kShuffled);
    }
  };
  int at = 0;
  for (; at + kLine <= count; at += kLine) quantize_line(x + at * size_of(D), at);
  if (at < count) {
    uint8_t padded[kLine * size_of(D)] = {};
    __builtin_memcpy(padded, x + at * size_of(D), size_t(count - at) * size_of(D));
    quantize_line(padded, at);
  }
}

template <class V>
void quantize(const void* x, Dtype dtype, int count, float factor, Second kind, int8_t* q, int8_t* second) {
  specialize(dtype, [&](auto known_dtype) {
    specialize<Second::nothing, Second::residual, Second::high>(kind, [&](auto known_kind) {
      quantize_as<V, known_dtype.value, known_kind.value>(static_cast<const uint8_t*>(x), count, factor, q,
                                                          second);
    });
  });
}

}  // namespace
}  // namespace intelgemm
