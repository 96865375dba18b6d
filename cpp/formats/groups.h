// Weights with a scale for each *group* of consecutive inputs. Their kernels are in kernels/groups, and
// docs/numerics.md has their arithmetic.
//
// A group's scale is an int16 *multiplier* of its channel's scale, and the group may have an int16 *offset*:
//
//   weight = channel scale * (multiplier * integer + offset * centre)
//
// A *unit* is 8 quads, or 32 inputs. It has a line for each bit of a weight, and each line has a byte for
// each weight of a quad. A weight's bits are cut into a low *field* of 8, 4 or 2 bits, and a top field with
// the rest. The low fields come first. As many quads share a line as their fields fit a byte, the first in
// its lowest bits. So with 5 bits, line k holds the nibbles of quads 2k and 2k + 1, and bit k of the fifth
// line is the top bit of quad k.
//
// A *header* comes before each group's units: 16 multipliers, and then 16 offsets if there are any. A group
// of 16 is half a unit, so each unit then has two headers. A *segment* is 8 units.
#pragma once

#include "formats/format.h"

namespace intelgemm {

constexpr int kUnitQuads = 8, kUnitInputs = kUnitQuads * kQuadInputs;
constexpr int kSegmentUnits = 8;
constexpr int kMultipliersBytes = kPanelWidth * sizeof(int16_t);
constexpr uint32_t kEachByte = 0x01010101;

// Where some bits of one quad's weights lie in a unit.
struct Field {
  int line, shift;
  int first_bit;  // within a weight
  uint32_t mask;  // of those bits, in each of four weights
};

namespace {
constexpr int groups_in_unit(FormatId id) { return kTraits[id].smallest_group < kUnitInputs ? 2 : 1; }
constexpr int low_bits(FormatId id) { return kTraits[id].bits == 8 ? 8 : kTraits[id].bits >= 4 ? 4 : 2; }
constexpr int field_count(FormatId id) { return kTraits[id].bits > low_bits(id) ? 2 : 1; }

constexpr Field field_of(FormatId id, int index, int quad) {
  const int first_bit = index * low_bits(id);
  const int bits = index == 0 ? low_bits(id) : kTraits[id].bits - first_bit;
  return {.line = first_bit + quad * bits / 8,
          .shift = quad * bits % 8,
          .first_bit = first_bit,
          .mask = ((1u << bits) - 1) * kEachByte << first_bit};
}
}  // namespace

// The layout with the largest groups that divide `group_size`, or null if the format has none.
const Format* grouped_format(FormatId id, int64_t group_size, bool has_offsets);

}  // namespace intelgemm
