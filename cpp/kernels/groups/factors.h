// Reads the headers of weights with groups into vectors. formats/groups.h has the terms.
#pragma once

#include "formats/groups.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// The multiplier and the offset of one group, for a vector of channels.
template <class V, bool Offsets>
struct Factors {
  using Floats = typename V::Floats;
  Floats multiplier, minus_offset;

  IG_INLINE void read(const uint8_t* header, int group) {
    multiplier = V::from_int16(header + group * (1 + Offsets) * kMultipliersBytes);
    if constexpr (Offsets) minus_offset = -V::from_int16(header + (2 * group + 1) * kMultipliersBytes);
  }
  // Returns `total` plus the group's part. `start` is the one that `sum` began from.
  IG_INLINE Floats added(typename V::Words sum, const float& start, Floats total) const {
    total = V::add_integer_product(__builtin_convertvector(typename V::Ints(sum), Floats), multiplier, total);
    if constexpr (!Offsets) return total;
    return V::add_integer_product(Floats(typename V::Words{} + load<uint32_t>(&start)), minus_offset, total);
  }
  IG_INLINE void add(typename V::Words sum, const float& start, float* running) const {
    store(running, added(sum, start, load<Floats>(running)));
  }
};

}  // namespace
}  // namespace intelgemm
