// Reads the codes and the headers of weights with groups into vectors. formats/groups.h has the terms.
#pragma once

#include "formats/groups.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// The stored bits of one quad, for the channels whose bytes `codes` points to.
template <class V, FormatId Id>
IG_INLINE typename V::Words bits_of(const uint8_t* codes, unsigned quad) {
  using Words = typename V::Words;
  Words bits = {};
  unroll<field_count(Id)>([&](auto index) IG_LAMBDA {
    const Field field = field_of(Id, index.value, int(quad));
    const Words line = load<Words>(codes + field.line * kLine);
    if constexpr (index.value == 0) {
      bits = line >> field.shift & field.mask;
    } else {
      const int up = field.first_bit - field.shift;
      bits |= line << (up > 0 ? up : 0) >> (up < 0 ? -up : 0) & field.mask;
    }
  });
  return bits;
}

template <class V, FormatId Id>
IG_INLINE typename V::Words codes_of(const uint8_t* codes, unsigned quad) {
  if constexpr (kTraits[Id].has_table) return V::look_up(kTraits[Id].table, bits_of<V, Id>(codes, quad));
  return bits_of<V, Id>(codes, quad);
}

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
