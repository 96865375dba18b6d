// Assembles a family's table from the description of its multiply, M, which int8/tile.h explains.
#pragma once

#include "kernels/attend.h"
#include "kernels/combine.h"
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

template <class V, FormatId Id = kFirstGroupedId>
constexpr void add_grouped_formats(Kernels& kernels, DotKernel* dot) {
  kernels.for_format[Id] = {.encoded_size = kUnitsEncodedSize,
                            .size_with_outliers = kUnitsEncodedSize + kListSize,
                            .encode = encode_units<V, Id>,
                            .dot = dot,
                            .finish = finish<V, double>};
  if constexpr (Id + 1 < kFormatCount) add_grouped_formats<V, FormatId(Id + 1)>(kernels, dot);
}

// The three multiplies are the family's in multiplies.h.
template <class M, DotKernel* Int8, DotKernel* Values, DotKernel* Groups>
constexpr Kernels family() {
  using V = typename M::V;
  Kernels kernels{};
  kernels.limits = M::kLimits;
  kernels.amax = amax<V>;
  kernels.sum_of_magnitudes = sum_of_magnitudes<V>;
  kernels.quantize = quantize<V>;
  kernels.rotate = rotate<V, false>;
  kernels.for_format[kInt8Id] = {.encoded_size = M::kEncodedSize,
                                 .size_with_outliers = M::kSizeWithOutliers,
                                 .encode = M::encode,
                                 .dot = Int8,
                                 .finish = finish<V, int32_t>};
  add_grouped_formats<V>(kernels, Groups);
  kernels.exponentials = exponentials<V>;
  kernels.gate = gate<V>;
  kernels.combine = combine<V>;
  kernels.mix = mix<V>;
  kernels.norm = norm<V>;
  kernels.widen = widen<V>;
  kernels.attention = {.turn = turn<V>,
                       .quantize = quantize_head<V>,
                       .keys_to_values = keys_to_values<V>,
                       .clear = clear<V>,
                       .attend = attend<V, Int8, Values>,
                       .merge = merge<V>,
                       .conclude = conclude<V>};
  kernels.enter = [](int, ThreadState&) {};
  kernels.leave = [](const ThreadState&) { V::fence(); };
  return kernels;
}

}  // namespace
}  // namespace intelgemm
