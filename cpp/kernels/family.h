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

template <class V, template <FormatId, bool> class Unit, FormatId... Ids>
constexpr void add_grouped(Kernels& kernels) {
  ((kernels.for_format[Ids] = {kUnitsEncodedSize, encode_units<V, Ids>, dot_groups<V, Unit, Ids>,
                               finish<V, double>}),
   ...);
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
  add_grouped<V, Unit, kBits4Id, kBits5Id, kBits6Id, kBits8Id, kFp4Id>(kernels);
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
