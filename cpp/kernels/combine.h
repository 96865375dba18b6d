// Weighted sums of rows of floats. Each lane is a column, so the width of the vectors changes no bit.
#pragma once

#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// Sums `Width` vectors of columns, from `first` on.
template <class V, int Width>
IG_INLINE void combine_columns(const Combine& c, int first) {
  constexpr int kRowsAhead = 8;
  typename V::Floats sums[2][Width] = {};
  const float* row = c.rows + first;
  const float* following = c.following ? c.following + first * c.count : row;
  for (int i = 0; i < c.count; ++i, row += c.stride, following += Width * V::kLanes) {
    const float weights[] = {c.weights[0][i], c.weights[1][i]};
    unroll<Width>([&](int v) IG_LAMBDA {
      if (v * V::kBytes % kLine == 0) {
        prefetch<Hint::l1>(uintptr_t(row) + sizeof(float) * size_t(kRowsAhead * c.stride + v * V::kLanes));
        if (c.following) prefetch<Hint::l2>(uintptr_t(following + v * V::kLanes));
      }
      const auto values = load<typename V::Floats>(row + v * V::kLanes);
      sums[0][v] += values * weights[0];
      sums[1][v] += values * weights[1];
    });
  }
  unroll<2 * Width>([&](int i)
                        IG_LAMBDA { store(c.out[i % 2] + first + i / 2 * V::kLanes, sums[i % 2][i / 2]); });
}

template <class V>
void combine(const Combine& c) {
  constexpr int kWidest = V::kBytes == kLine ? 12 : 4;  // vectors whose two sums fit the registers
  for (int first = 0, vectors; first < c.columns; first += vectors * V::kLanes) {
    vectors = smaller((c.columns - first) / V::kLanes, kWidest);
    auto take = [&](auto width) { combine_columns<V, width.value>(c, first); };
    if constexpr (V::kBytes == kLine) {
      specialize<1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12>(vectors, take);
    } else {
      specialize<2, 4>(vectors, take);
    }
  }
}

}  // namespace
}  // namespace intelgemm
