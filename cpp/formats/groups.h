// Weights of 4, 5, 6 or 8 bits, with a scale for each *group* of consecutive inputs. Their kernels are in
// kernels/groups, and docs/numerics.md has their arithmetic.
//
// A group's scale is an int16 *multiplier* of its channel's scale, and the group may have an int16 *offset*:
//
//   weight = channel scale * (multiplier * integer + offset * centre)
//
// The integer is stored as a *code*, which is larger by the format's *centre*, and so is never negative.
//
// A *unit* is 8 quads, or 32 inputs. Each of its lines has a byte for each weight of a quad:
//   8 bits   line k is quad k
//   4 bits   line k holds quad 2k in its low nibbles, and quad 2k + 1 in its high ones
//   5 bits   the same, and bit k of a fifth line is the top bit of quad k
//   6 bits   the same, and two more lines hold the top two bits of four quads each
//   fp4      as 4 bits, but a nibble is an index into kFp4Codes
//
// A *header* comes before each group's units: 16 multipliers, and then 16 offsets if there are any. With 6
// bits a group is half a unit, so each unit has two headers. A *segment* is 8 units.
#pragma once

#include "formats/format.h"

namespace intelgemm {

constexpr int kUnitQuads = 8, kUnitInputs = kUnitQuads * kQuadInputs;
constexpr int kSegmentUnits = 8;
constexpr int kMultipliersBytes = kPanelWidth * sizeof(int16_t);
// Twice the values of the 4-bit float E2M1, plus the centre.
constexpr uint8_t kFp4Codes[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

namespace {
constexpr int stored_bits(FormatId id) {
  return id == kBits5Id ? 5 : id == kBits6Id ? 6 : id == kBits8Id ? 8 : 4;
}
constexpr int centre_of(FormatId id) { return id == kFp4Id ? 16 : 1 << (stored_bits(id) - 1); }
constexpr int groups_in_unit(FormatId id) { return id == kBits6Id ? 2 : 1; }
}  // namespace

// It stores the largest groups that divide `group_size`, of 32, 64 and 128 inputs, or of 16 with 6 bits.
const Format& grouped_format(FormatId id, int64_t group_size, bool has_offsets);

}  // namespace intelgemm
