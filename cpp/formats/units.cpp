#include "formats/units.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace intelgemm {
namespace {

// Calls visit(quad, field) for each part of a unit.
template <FormatId Id, class Visit>
void for_each_field(Visit&& visit) {
  for (int quad = 0; quad < kUnitQuads; ++quad)
    for (int index = 0; index < field_count(Id); ++index) visit(quad, field_of(Id, index, quad));
}

// Calls visit(first input, inputs, offset of its codes) for each unit.
template <class Visit>
void for_each_unit(const Format& format, int64_t ic, Visit&& visit) {
  for (int64_t first = 0, unit = 0; first < ic; first += kUnitInputs, ++unit) {
    visit(first, int(std::min<int64_t>(kUnitInputs, ic - first)),
          unit * format.unit_bytes + ((unit >> format.header_shift) + 1) * format.header_bytes);
  }
}

template <FormatId Id>
void pack(const Format& format, const Plain& rows, int channels, int64_t ic, uint8_t* panel) {
  constexpr int kBits = kTraits[Id].bits;
  for_each_unit(format, ic, [&](int64_t first, int inputs, int64_t at) {
    for (int channel = 0; channel < channels; ++channel) {
      uint32_t quads[kUnitQuads] = {};
      uint32_t lines[kBits] = {};
      const int8_t* from = rows.weights + channel * ic + first;
      if (inputs == kUnitInputs)
        std::memcpy(quads, from, kUnitInputs);  // a known size is inlined
      else
        std::memcpy(quads, from, inputs);
      for_each_field<Id>([&](int quad, const Field& field) {
        const uint32_t stored = quads[quad] ^ kEachByte << (kBits - 1);
        lines[field.line] |= (stored & field.mask) >> field.first_bit << field.shift;
      });
      for (int line = 0; line < kBits; ++line)
        store(panel + at + line * kLine + channel * kQuadInputs, lines[line]);
    }
  });
}

template <FormatId Id>
void unpack(const Format& format, const uint8_t* panel, int channels, int64_t ic, const Plain& rows) {
  for_each_unit(format, ic, [&](int64_t first, int inputs, int64_t at) {
    for (int channel = 0; channel < channels; ++channel) {
      uint32_t quads[kUnitQuads] = {};
      for_each_field<Id>([&](int quad, const Field& field) {
        const auto word = load<uint32_t>(panel + at + field.line * kLine + channel * kQuadInputs);
        quads[quad] |= word >> field.shift << field.first_bit & field.mask;
      });
      const auto* codes = reinterpret_cast<const uint8_t*>(quads);
      for (int i = 0; i < inputs; ++i)
        rows.weights[channel * ic + first + i] = int8_t(codes[i] - (1 << (kTraits[Id].bits - 1)));
    }
  });
}

// Calls `body` with the id, as a constant, of the first format that has so many bits.
template <FormatId Id = kFirstGroupedId, class Body>
void with_bits(int bits, Body&& body) {
  if (kTraits[Id].bits == bits) return body(std::integral_constant<FormatId, Id>{});
  if constexpr (Id + 1 < kFirstLevelsId) with_bits<FormatId(Id + 1)>(bits, body);
}

}  // namespace

void pack_units(const Format& format, const Plain& rows, int channels, int64_t ic, uint8_t* panel) {
  with_bits(kTraits[format.id].bits, [&](auto id) { pack<id.value>(format, rows, channels, ic, panel); });
}

void unpack_units(const Format& format, const uint8_t* panel, int channels, int64_t ic, const Plain& rows) {
  with_bits(kTraits[format.id].bits, [&](auto id) { unpack<id.value>(format, panel, channels, ic, rows); });
}

}  // namespace intelgemm
