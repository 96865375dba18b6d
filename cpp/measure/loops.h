// The loops behind measure/kernels.h, at any vector width.
#pragma once

#include "kernels/int8/dot.h"
#include "kernels/int8/listed.h"
#include "measure/kernels.h"

namespace intelgemm {
namespace {

constexpr int kPairedQuadStep = 2 * kInt8QuadBytes;

template <class V>
uint32_t read(const uint8_t* data, int64_t bytes, const Read& how) {
  typename V::Words seen = {};
  specialize<1, 2, 4, 8, 12, 16>(how.streams, [&](auto streams) {
    specialize(how.hint, [&](auto hint) {
      const int64_t length = bytes / kLine / streams * kLine;
      const int64_t distance = how.distance;
      typename V::Words folded = {};
      for (const uint8_t *at = data, *end = data + length; at != end; at += kLine) {
        const uint8_t* line = at;
        unroll<streams.value>([&](int) IG_LAMBDA {
          prefetch<hint.value>(uintptr_t(line) + uintptr_t(distance));
          for (int part = 0; part < kLine; part += V::kBytes) folded ^= load<typename V::Words>(line + part);
          line = opaque(line + length);
        });
      }
      for (auto i = length * streams; i < bytes; i += V::kBytes) folded ^= load<typename V::Words>(data + i);
      seen = folded;
    });
  });
  return sum_of_lanes(seen);
}

template <class M>
void dot_paired(const Dot& whole) {
  constexpr int kRows = smaller(M::kLimits.tile_rows, M::kLimits.tile_sums / 2);
  Dot d = whole;
  for (int row = 0; row < whole.rows;
       row += kRows, d.x += kRows * d.x_stride, d.sums += kRows * kSumsStride) {
    unroll<kRows>([&](auto i) {
      if (i + 1 == smaller(kRows, whole.rows - row))
        dot_tile<M, i.value + 1, 2, Hint::none, kPairedQuadStep>(d, {});
    });
  }
  if constexpr (M::kSpills)
    ListWalker<M, Int8Quads<typename M::V, kPairedQuadStep>, 2>(whole, whole.weights, whole.sums, 0)
        .take_rows(whole.rows);
}

}  // namespace
}  // namespace intelgemm
