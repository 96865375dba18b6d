// Assembles a family's table from the description of its multiply, M, which int8/tile.h explains.
#pragma once

#include "kernels/attend.h"
#include "kernels/delta.h"
#include "kernels/exact_groups/encode.h"
#include "kernels/finish.h"
#include "kernels/gate.h"
#include "kernels/groups/encode.h"
#include "kernels/heads.h"
#include "kernels/kernels.h"
#include "kernels/multiplies.h"
#include "kernels/norm.h"
#include "kernels/quantize.h"
#include "kernels/rotate.h"

namespace intelgemm {
namespace {

// A family's functions in multiplies.h.
struct Multiplies {
  DotKernel *int8, *values, *levels, *groups, *exact_groups;
  DotKernel* scores = int8;
};

template <class M>
constexpr FormatKernels with_rows_of_int8(DotKernel* dot, void (*finish)(const Finish&)) {
  return {.encoded_size = M::kEncodedSize,
          .size_with_outliers = M::kSizeWithOutliers,
          .encode = M::encode,
          .dot = dot,
          .finish = finish};
}

template <class M>
constexpr void add_multiplies(Kernels& kernels, const Multiplies& dots) {
  using V = typename M::V;
  FormatKernels* const multiplies = kernels.multiplies;
  multiplies[int(Arithmetic::int8)] = with_rows_of_int8<M>(dots.int8, finish<V, int32_t>);
  multiplies[int(Arithmetic::levels)] = with_rows_of_int8<M>(dots.levels, finish<V, int32_t>);
  multiplies[int(Arithmetic::groups)] = {.encoded_size = kUnitsEncodedSize,
                                         .size_with_outliers = kUnitsEncodedSize + kListSize,
                                         .encode = encode_units<V>,
                                         .dot = dots.groups,
                                         .finish = finish<V, double>};
  multiplies[int(Arithmetic::exact_groups)] = {
      .encoded_size = M::kHasVnni ? kSummedSize : Spilling<V>::kEncodedSize,
      .size_with_outliers = M::kHasVnni ? 1 + kListSize : Spilling<V>::kSizeWithOutliers,
      .encode = encode_with_sums<M>,
      .dot = dots.exact_groups,
      .finish = finish<V, LowAndHigh>};
}

template <class M, const Multiplies& Dots>
constexpr Kernels family() {
  using V = typename M::V;
  Kernels kernels{};
  kernels.limits = M::kLimits;
  kernels.amax = amax<V>;
  kernels.sum_of_magnitudes = sum_of_magnitudes<V>;
  kernels.quantize = quantize<V>;
  kernels.rotate = rotate<V, false>;
  kernels.rotate_back = rotate<V, true>;
  add_multiplies<M>(kernels, Dots);
  kernels.exponentials = exponentials<V>;
  kernels.gate = gate<V>;
  kernels.mix = mix<V>;
  kernels.norm = norm<V>;
  kernels.widen = widen<V>;
  kernels.attention = {.turn = turn<V>,
                       .quantize = quantize_head<V>,
                       .keys_to_values = keys_to_values<V>,
                       .clear = clear<V>,
                       .attend = attend<V, Dots.scores, Dots.values>,
                       .merge = merge<V>,
                       .conclude = conclude<V>};
  kernels.delta = {.convolve = convolve<V>,
                   .compare_keys = compare_keys<V>,
                   .decay = decay<V>,
                   .recur = recur<V>,
                   .fold = fold<V>};
  kernels.enter = [](int, ThreadState&) {};
  kernels.leave = [](const ThreadState&) { V::fence(); };
  return kernels;
}

}  // namespace
}  // namespace intelgemm
