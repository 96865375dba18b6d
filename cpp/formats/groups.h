// Weights with a scale for each *group* of consecutive inputs. Their kernels are in kernels/groups and
// kernels/exact_groups, and docs/numerics.md has their arithmetic.
//
// A group's scale is an int16 *multiplier* of its channel's scale, and the group may have an int16 *offset*:
//
//   weight = channel scale * (multiplier * integer + offset * centre)
//
// The integers lie in units, as units.h says. A *header* comes before each group's units: 16 multipliers, and
// then 16 offsets if there are any. A group of 16 is half a unit, so each unit then has two headers. A
// *segment* is 8 units.
//
// With exact sums and offsets, a header instead has a word for each channel: its multiplier, and above that
// its *base*, which is the weight that a code of 0 stands for. So weight = multiplier * code + base.
#pragma once

#include "formats/units.h"

namespace intelgemm {

constexpr int kSegmentUnits = 8;
constexpr int kMultipliersBytes = kPanelWidth * sizeof(int16_t);
// With exact sums, centre * (|multiplier| + |offset|) is at most this. So a weight is two signed bytes.
constexpr int kLargestExactWeight = 127 * 256 + 127;

namespace {
constexpr int groups_in_unit(FormatId id) { return kTraits[id].smallest_group < kUnitInputs ? 2 : 1; }
}  // namespace

// The layout with the largest groups that divide `group_size`, or null if the format has none.
const Format* grouped_format(FormatId id, int64_t group_size, bool has_offsets, bool is_exact = false);

}  // namespace intelgemm
