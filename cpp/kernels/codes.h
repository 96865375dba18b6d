// Reads the codes of weights with few bits into vectors. formats/units.h has the terms.
#pragma once

#include "formats/levels.h"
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

// With a table for more than 4 bits. The top field chooses the half of the table, and inverts the code.
template <class V, FormatId Id>
IG_INLINE typename V::Words wide_table_codes(const uint8_t* codes, unsigned quad) {
  using Words = typename V::Words;
  using Bytes = typename V::Bytes;
  constexpr int kTopBits = kTraits[Id].bits - 4;
  const Field low = field_of(Id, 0, int(quad));
  const Field top = field_of(Id, 1, int(quad));
  const Words index = load<Words>(codes + low.line * kLine) >> low.shift & low.mask;
  const Words tops = load<Words>(codes + top.line * kLine);
  auto is_set = [&](int bit) IG_LAMBDA { return Bytes(tops << (7 - top.shift - bit)) < 0; };
  Bytes found = Bytes(V::look_up(kTraits[Id].table, index));
  if constexpr (kTopBits == 2) found = is_set(0) ? Bytes(V::look_up(kTraits[Id].table + 16, index)) : found;
  return Words(found ^ is_set(kTopBits - 1));
}

// The tables of a chained format, with their codes shifted down by `Shift`.
template <FormatId Id, int Shift>
struct ChainTables {
  uint8_t codes[16] = {};
  uint8_t mirrors[16] = {};  // for the next weight

  constexpr ChainTables() {
    for (int stored = 0; stored < 16; ++stored) {
      codes[stored] = kTraits[Id].table[stored] >> Shift;
      mirrors[stored] = stored % 2 * kMirror >> Shift;
    }
  }
};

template <class V, FormatId Id, int Shift = 0>
IG_INLINE typename V::Words chained_codes(const uint8_t* codes, unsigned quad) {
  static constexpr ChainTables<Id, Shift> kTables;
  const unsigned previous = quad > 0 ? quad - 1 : 0;
  const auto mirrors = V::look_up(kTables.mirrors, bits_of<V, Id>(codes, previous)) & (quad > 0 ? ~0u : 0u);
  return V::look_up(kTables.codes, bits_of<V, Id>(codes, quad)) ^ mirrors;
}

template <class V, FormatId Id>
IG_INLINE typename V::Words codes_of(const uint8_t* codes, unsigned quad) {
  if constexpr (!kTraits[Id].has_table) {
    return bits_of<V, Id>(codes, quad);
  } else if constexpr (kTraits[Id].is_chained) {
    return chained_codes<V, Id>(codes, quad);
  } else if constexpr (kTraits[Id].bits == 4) {
    return V::look_up(kTraits[Id].table, bits_of<V, Id>(codes, quad));
  } else {
    return wide_table_codes<V, Id>(codes, quad);
  }
}

}  // namespace
}  // namespace intelgemm
