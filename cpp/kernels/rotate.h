// A *rotation* spreads a few large values over their neighbours, so that all of them fit 8 bits better. It
// gives the values fixed signs, and multiplies each 64 by a Hadamard matrix. Of the rest, it takes each 16,
// and leaves the last few alone. A dot product stays the same if both of its sides are rotated.
#pragma once

#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// Bit i is i0 i1 + i2 i3 + i4 i5 of the bits of i. These signs spread a run of equal values evenly too.
constexpr uint64_t kRotationSigns = 0x8777788878887888;

// Value i is negative if bit i is set. It is a table, or GCC would build each vector lane by lane.
struct alignas(kLine) SignedTable {
  float values[64] = {};
  constexpr SignedTable(uint64_t bits, float size) {
    for (int i = 0; i < 64; ++i) values[i] = bits >> i & 1 ? -size : size;
  }
};

template <class V, int Size, bool Back>
IG_INLINE void rotate_block(float* x) {
  using Floats = typename V::Floats;
  constexpr int kCount = Size / V::kLanes;
  static constexpr SignedTable kFactors{kRotationSigns, Size == 64 ? 0.125f : 0.25f};
  static constexpr SignedTable kUpperLanes[] = {{0xAAAA, 1}, {0xCCCC, 1}, {0xF0F0, 1}, {0xFF00, 1}};
  auto with_signs = [](int i, Floats values)
                        IG_LAMBDA { return values * load<Floats>(kFactors.values + i * V::kLanes); };
  Floats v[kCount];
  unroll<kCount>([&](int i) IG_LAMBDA {
    v[i] = load<Floats>(x + i * V::kLanes);
    if constexpr (!Back) v[i] = with_signs(i, v[i]);
  });
  // Values that lie 1, 2, 4 and so on apart become their sum and their difference.
  unroll<__builtin_ctz(Size)>([&](auto level) IG_LAMBDA {
    constexpr int kApart = 1 << level.value, kOther = kApart / V::kLanes;
    unroll<kCount>([&](auto i) IG_LAMBDA {
      if constexpr (kOther == 0) {
        v[i] = V::add_exact_product(v[i], load<Floats>(kUpperLanes + level.value), swapped<kApart>(v[i]));
      } else if constexpr ((i.value & kOther) == 0) {
        const Floats difference = v[i] - v[i + kOther];
        v[i] += v[i + kOther];
        v[i + kOther] = difference;
      }
    });
  });
  unroll<kCount>([&](int i) IG_LAMBDA { store(x + i * V::kLanes, Back ? with_signs(i, v[i]) : v[i]); });
}

// In place. `Back` undoes it.
template <class V, bool Back>
void rotate(float* x, int count) {
  int at = 0;
  for (; at + 64 <= count; at += 64) rotate_block<V, 64, Back>(x + at);
  for (; at + 16 <= count; at += 16) rotate_block<V, 16, Back>(x + at);
}

}  // namespace
}  // namespace intelgemm
