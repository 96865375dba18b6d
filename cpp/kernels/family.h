// Assembles a family's table from the description of its multiply, M, which int8/tile.h explains.
#pragma once

#include "kernels/attend.h"
#include "kernels/finish.h"
#include "kernels/gate.h"
#include "kernels/groups/dot.h"
#include "kernels/norm.h"
#include "kernels/quantize.h"

namespace intelgemm {
namespace {

template <class V, template <FormatId, bool> class Unit, FormatId Id = kFirstGroupedId>
constexpr void add_grouped(Kernels& kernels) {
  kernels.for_format[Id] = {kUnitsEncodedSize, encode_units<V, Id>, dot_groups<V, Unit, Id>,
                            finish<V, double>};
  if constexpr (Id + 1 < kFormatCount) add_grouped<V, Unit, FormatId(Id + 1)>(kernels);
}

// `Unit` multiplies weights with groups; see groups/dot.h.
template <class M, template <FormatId, bool> class Unit = InVectors<M>::template Unit>
constexpr Kernels family(void (*int8_dot)(const Dot&)) {
  using V = typename M::V;
  Kernels kernels{};
  kernels.limits = M::kLimits;
  kernels.amax = amax<V>;
  kernels.quantize = quantize<V>;
  kernels.for_format[kInt8Id] = {M::kEncodedSize, M::encode, int8_dot, finish<V, int32_t>};
  add_grouped<V, Unit>(kernels);
  kernels.exponentials = exponentials<V>;
  kernels.gate = gate<V>;
  kernels.mix = mix<V>;
  kernels.norm = norm<V>;
  kernels.widen = widen<V>;
  kernels.attention = {rotate<V>, prepare_query<V>, to_halves<V>, clear<V>, attend<V>, merge<V>, conclude<V>};
  kernels.enter = [](int, ThreadState&) {};
  kernels.leave = [](const ThreadState&) { V::fence(); };
  return kernels;
}

}  // namespace
}  // namespace intelgemm
