// Assembles a family's table from the description of its multiply, M, which int8/tile.h explains.
#pragma once

#include "kernels/attend.h"
#include "kernels/finish.h"
#include "kernels/gate.h"
#include "kernels/norm.h"
#include "kernels/quantize.h"

namespace intelgemm {
namespace {

template <class M>
constexpr Kernels family(void (*int8_dot)(const Dot&)) {
  using V = typename M::V;
  Kernels kernels{};
  kernels.limits = M::kLimits;
  kernels.encoded_size = M::kEncodedSize;
  kernels.amax = amax<V>;
  kernels.quantize = quantize<V>;
  kernels.encode = M::encode;
  kernels.for_format[kInt8Id] = {int8_dot, finish<V>};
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
