// Assembles a family's table from the description of its multiply, M, which int8/tile.h explains.
#pragma once

#include "kernels/attend.h"
#include "kernels/combine.h"
#include "kernels/finish.h"
#include "kernels/groups/dot.h"
#include "kernels/int8/dot.h"

namespace intelgemm {
namespace {

template <class M, template <FormatId, bool> class Unit, FormatId Id = kFirstGroupedId>
constexpr void add_grouped(Kernels& kernels) {
  kernels.for_format[Id] = {kUnitsEncodedSize, kUnitsEncodedSize + kListSize, encode_units<typename M::V, Id>,
                            dot_groups<M, Unit, Id>, finish<typename M::V, double>};
  if constexpr (Id + 1 < kFormatCount) add_grouped<M, Unit, FormatId(Id + 1)>(kernels);
}

// `Dense` multiplies int8 weights, without the rows' lists. `Values` is attention's second product, which has
// signed weights and unsigned rows. `Unit` multiplies weights with groups; see groups/dot.h.
template <class M, void (*Dense)(const Dot&) = dot<M>,
          void (*Values)(const Dot&) = dot<UnsignedRows<M>, false>,
          template <FormatId, bool> class Unit = InVectors<M>::template Unit>
constexpr Kernels family() {
  using V = typename M::V;
  Kernels kernels{};
  kernels.limits = M::kLimits;
  kernels.amax = amax<V>;
  kernels.sum_of_magnitudes = sum_of_magnitudes<V>;
  kernels.quantize = quantize<V>;
  kernels.rotate = rotate<V, false>;
  kernels.for_format[kInt8Id] = {M::kEncodedSize, M::kSizeWithOutliers, M::encode, dot_with_lists<M, Dense>,
                                 finish<V, int32_t>};
  add_grouped<M, Unit>(kernels);
  kernels.exponentials = exponentials<V>;
  kernels.gate = gate<V>;
  kernels.combine = combine<V>;
  kernels.mix = mix<V>;
  kernels.norm = norm<V>;
  kernels.widen = widen<V>;
  kernels.attention = {
      turn<V>,  quantize_head<V>, keys_to_values<V>, clear<V>, attend<V, dot_with_lists<M, Dense>, Values>,
      merge<V>, conclude<V>};
  kernels.enter = [](int, ThreadState&) {};
  kernels.leave = [](const ThreadState&) { V::fence(); };
  return kernels;
}

}  // namespace
}  // namespace intelgemm
