// How weights of a few bits lie in a panel, with groups or with levels.
//
// A *unit* is 8 quads, or 32 inputs. It has a line for each bit of a weight, and each line has a byte for
// each weight of a quad. A weight's bits are cut into a low *field* of 8, 4 or 2 bits, and a top field with
// the rest. The low fields come first. As many quads share a line as their fields fit a byte, the first in
// its lowest bits. So with 5 bits, line k holds the nibbles of quads 2k and 2k + 1, and bit k of the fifth
// line is the top bit of quad k.
#pragma once

#include "formats/format.h"

namespace intelgemm {

constexpr int kUnitQuads = 8, kUnitInputs = kUnitQuads * kQuadInputs;
constexpr uint32_t kEachByte = 0x01010101;

// Where some bits of one quad's weights lie in a unit.
struct Field {
  int line, shift;
  int first_bit;  // within a weight
  uint32_t mask;  // of those bits, in each of four weights
};

namespace {
constexpr int low_bits(FormatId id) { return kTraits[id].bits == 8 ? 8 : kTraits[id].bits >= 4 ? 4 : 2; }
constexpr int field_count(FormatId id) { return kTraits[id].bits > low_bits(id) ? 2 : 1; }

[[gnu::always_inline]] constexpr Field field_of(FormatId id, int index, int quad) {
  const int first_bit = index * low_bits(id);
  const int bits = index == 0 ? low_bits(id) : kTraits[id].bits - first_bit;
  return {.line = first_bit + quad * bits / 8,
          .shift = quad * bits % 8,
          .first_bit = first_bit,
          .mask = ((1u << bits) - 1) * kEachByte << first_bit};
}
}  // namespace

// These copy one panel's units, and leave its headers alone. A plain integer is the stored bits less half
// their range, also where they index a table.
void pack_units(const Format& format, const Plain& rows, int channels, int64_t ic, uint8_t* panel);
void unpack_units(const Format& format, const uint8_t* panel, int channels, int64_t ic, const Plain& rows);

}  // namespace intelgemm
