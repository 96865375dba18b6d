// Assembles a family's table from its vectors and its multiply.
#pragma once

#include "kernels/dot.h"
#include "kernels/finish.h"
#include "kernels/gate.h"
#include "kernels/quantize.h"

namespace intelgemm {
namespace {

template <class V>
uint32_t read(const uint8_t* data, int64_t bytes, const Read& how) {
  typename V::Words seen = {};
  specialize<1, 2, 4, 8, 12, 16>(how.streams, [&](auto streams) {
    specialize(how.hint, [&](auto hint) {
      const int64_t length = bytes / kLine / streams * kLine, distance = how.distance;
      typename V::Words folded = {};
      for (const uint8_t *at = data, *end = data + length; at != end; at += kLine) {
        const uint8_t* line = at;
        unroll<streams.value>([&](auto) INTELGEMM_LAMBDA {
          prefetch<hint.value>(uintptr_t(line) + uintptr_t(distance));
          for (int part = 0; part < kLine; part += V::kBytes) folded ^= load<typename V::Words>(line + part);
          line = opaque(line + length);
        });
      }
      for (int64_t at = length * streams; at < bytes; at += V::kBytes)
        folded ^= load<typename V::Words>(data + at);
      seen = folded;
    });
  });
  return sum_of_lanes(seen);
}

template <class M>
constexpr Kernels family(const char* name, void (*multiply)(const Dot&), void (*paired)(const Dot&)) {
  using V = typename M::V;
  auto enter = [](int, ThreadState&) {};
  auto leave = [](const ThreadState&) { V::fence(); };
  return {name,   M::kEncodedSize, M::kStreamedRows, amax<V>, quantize<V>, M::encode, multiply,
          paired, finish<V>,       gate<V>,          mix<V>,  read<V>,     enter,     leave};
}

}  // namespace
}  // namespace intelgemm
