// Turns the float scales and offsets of a row's groups into the multipliers that groups.h describes.
#pragma once

#include <cstdint>

#include "formats/format.h"

namespace intelgemm {

// weight = scale * integer + offset. The scales and offsets are finite.
struct GroupedRow {
  const int8_t* integers;  // as Plain has them
  const float* scales;
  const float* offsets;  // null unless the format has them
  int ic;
  int group_size;  // a multiple of the format's, or at least ic
};

struct ChannelScale {
  float value;        // a power of two
  bool is_far_apart;  // the multipliers are so coarse for the small groups that results would show it
};

// Writes the multipliers and offsets of `to`.
ChannelScale to_multipliers(const Format& format, const GroupedRow& row, const Plain& to);

// Replaces the integers of a format with a table by the values that they stand for. It is not for chains.
void integers_to_values(const Traits& traits, int count, int8_t* integers);

}  // namespace intelgemm
