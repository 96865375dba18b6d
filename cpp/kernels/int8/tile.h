// A tile is the sums of a few rows times a few panels, kept in vector registers while the weights pass.
//
// A family describes its multiply with a struct M:
//   V                      its vectors, as in vectors.h
//   kLimits                the tiles that fit its registers
//   encode                 how it wants the activations, in kEncodedSize or kSizeWithOutliers bytes each
//   kHasVnni               whether `accumulate` is exact for any activations, and not only for outliers
//   kSpills                whether its rows always have a list
//   accumulate             sums += weights . four activations, which are in every lane
//   accumulate_halves      with VNNI, the same for two int16
#pragma once

#include "formats/int8.h"
#include "kernels/lists.h"

namespace intelgemm {
namespace {

// The stored weights are 128 too large, so each sum is 128 * sum(q) too large. This is the offset
// that undoes it. `take` gets each vector of q on the way.
template <class V, class Take>
IG_INLINE int32_t shift_correction(const Encode& e, Take&& take) {
  auto sum = [count = e.count](const int8_t* q, auto&& visit) IG_LAMBDA {
    typename V::Words shifted = {};
    for (int at = 0; at < count; at += V::kBytes) {
      const auto values = load<typename V::Words>(q + at);
      visit(at, values);
      shifted += V::sum_bytes(values ^ 0x80808080u);
    }
    return sum_of_lanes(shifted) - 128u * uint32_t(count);
  };
  const uint32_t high = e.high ? sum(e.high, [](int, auto) {}) : 0;
  return int32_t(-128u * (sum(e.q, take) + (high << kHighShift)));
}

// For multiplies that take the activations as they are.
template <class Vec>
struct Verbatim {
  using V = Vec;
  static constexpr int kEncodedSize = 1, kSizeWithOutliers = 1 + kListSize;
  static constexpr bool kSpills = false;
  static int32_t encode(const Encode& e) {
    if (e.high) list_outliers<V>(e, e.row + e.lines * kLine, [](int, uint32_t) { return 0; });
    return shift_correction<V>(e, [to = e.row + e.first](int at, auto q) IG_LAMBDA { store(to + at, q); });
  }
};

// The same multiply for signed weights and unsigned rows, in which no two neighbours add up to more than 256.
template <class M>
struct UnsignedRows {
  using V = typename M::V;
  static constexpr Limits kLimits = {
      .tile_rows = M::kLimits.tile_rows, .tile_sums = M::kLimits.tile_sums, .streamed_rows = 0};
  template <class Words>
  static IG_INLINE Words accumulate(Words sums, Words weights, Words x) {
    return M::accumulate(sums, x, weights);
  }
};

// A lone panel may keep several `Copies` of its sums, so that its additions do not wait for each other.
template <class M, int Rows, int Panels, int Copies = 1>
class Tile {
  using Words = typename M::V::Words;
  static constexpr int kVectors = kInt8QuadBytes / M::V::kBytes;

 public:
  IG_INLINE explicit Tile(const Dot& d) : sums_(d.sums) {
    if (!d.accumulate) return;
    for_each_sum([&](int row, int i, int32_t* at) IG_LAMBDA { totals_[0][row][i] = load<Words>(at); });
  }

  // Multiplies one quad of each panel.
  template <int Copy = 0>
  IG_INLINE void add(const uint8_t* weights, int64_t panel_step, const uint8_t* x, int64_t x_stride) {
    Words quads[Panels * kVectors];
    unroll<Panels * kVectors>([&](int i) IG_LAMBDA {
      quads[i] = load<Words>(weights + i / kVectors * panel_step + i % kVectors * M::V::kBytes);
    });
    unroll<Rows>([&](int row) IG_LAMBDA {
      const Words values = Words{} + load<uint32_t>(x + row * x_stride);
      unroll<Panels * kVectors>([&](int i) IG_LAMBDA {
        totals_[Copy][row][i] = M::accumulate(totals_[Copy][row][i], quads[i], values);
      });
    });
  }

  IG_INLINE void store_sums() {
    for_each_sum([&](int row, int i, int32_t* at) IG_LAMBDA {
      Words sum = {};
      unroll<Copies>([&](int copy) IG_LAMBDA { sum += totals_[copy][row][i]; });
      store(at, sum);
    });
  }

 private:
  template <class Visit>
  IG_INLINE void for_each_sum(Visit&& visit) {
    unroll<Rows>([&](int row) IG_LAMBDA {
      unroll<Panels * kVectors>(
          [&](int i) IG_LAMBDA { visit(row, i, sums_ + row * kSumsStride + i * M::V::kLanes); });
    });
  }

  int32_t* const sums_;
  Words totals_[Copies][Rows][Panels * kVectors] = {};
};

}  // namespace
}  // namespace intelgemm
