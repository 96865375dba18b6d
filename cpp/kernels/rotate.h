// A *rotation* spreads a few large values over their neighbours, so that all of them fit 8 bits better. It
// gives the values fixed signs, and multiplies each 64 by a Hadamard matrix. Of the rest, it takes each 16,
// and leaves the last few alone. A dot product stays the same if both of its sides are rotated.
#pragma once

#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// Bit i is i0 i1 + i2 i3 + i4 i5 of the bits of i. With these signs, a run of equal values is spread evenly too.
constexpr uint64_t kRotationSigns = 0x8777788878887888;

// Lane i is -size if bit i is set, and else size.
template <class V>
INTELGEMM_INLINE typename V::Floats signed_by(uint64_t bits, float size) {
  typename V::Floats signs;
  unroll<V::kLanes>([&](auto i) INTELGEMM_LAMBDA { signs[i.value] = bits >> i.value & 1 ? -size : size; });
  return signs;
}

template <class V, int Size, bool Back>
INTELGEMM_INLINE void rotate_block(float* x) {
  using Floats = typename V::Floats;
  constexpr int kCount = Size / V::kLanes;
  constexpr uint64_t kUpperLanes[] = {0xAAAA, 0xCCCC, 0xF0F0, 0xFF00};
  auto with_signs = [](int i, Floats values) INTELGEMM_LAMBDA {
    return values * signed_by<V>(kRotationSigns >> i * V::kLanes, Size == 64 ? 0.125f : 0.25f);
  };
  Floats v[kCount];
  unroll<kCount>([&](auto i) INTELGEMM_LAMBDA {
    v[i] = load<Floats>(x + i * V::kLanes);
    if constexpr (!Back) v[i] = with_signs(i, v[i]);
  });
  // Values that lie 1, 2, 4 and so on apart become their sum and their difference.
  unroll<__builtin_ctz(Size)>([&](auto level) INTELGEMM_LAMBDA {
    constexpr int kApart = 1 << level.value, kOther = kApart / V::kLanes;
    unroll<kCount>([&](auto i) INTELGEMM_LAMBDA {
      if constexpr (kOther == 0) {
        v[i] = V::add_exact_product(v[i], signed_by<V>(kUpperLanes[level.value], 1), swapped<kApart>(v[i]));
      } else if constexpr ((i.value & kOther) == 0) {
        const Floats difference = v[i] - v[i + kOther];
        v[i] += v[i + kOther];
        v[i + kOther] = difference;
      }
    });
  });
  unroll<kCount>([&](auto i)
                     INTELGEMM_LAMBDA { store(x + i * V::kLanes, Back ? with_signs(i, v[i]) : v[i]); });
}

template <class V, bool Back>
void rotate(float* x, int count) {
  int at = 0;
  for (; at + 64 <= count; at += 64) rotate_block<V, 64, Back>(x + at);
  for (; at + 16 <= count; at += 16) rotate_block<V, 16, Back>(x + at);
}

}  // namespace
}  // namespace intelgemm
