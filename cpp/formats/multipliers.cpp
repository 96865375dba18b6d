#include "formats/multipliers.h"

#include <algorithm>
#include <cmath>

#include "formats/groups.h"

namespace intelgemm {
namespace {

constexpr double kLargestMultiplier = 32767;
constexpr double kSmallestExponent = -149;  // of a float32
// A few groups that are next to zero are dead weights. If one in so many is, the row's result rests on them.
constexpr int kCoarseOneIn = 3;
constexpr int kLostOneIn = 16;

int value_of(const Traits& traits, int integer) {
  return traits.has_table ? code_of(traits, integer + (1 << (traits.bits - 1))) - traits.centre : integer;
}

// A group's scale, and its offset in units of the codes' centre.
struct Factors {
  float scale = 0;
  float offset = 0;
};

// A group of zeros gets zeros. Its scale is made up, and could dwarf the real ones.
Factors factors_of(const Traits& traits, const GroupedRow& row, int group) {
  const int8_t* const integers = row.integers + group * row.group_size;
  const int count = std::min(row.group_size, row.ic - group * row.group_size);
  const float scale = row.scales[group];
  const float offset = row.offsets ? row.offsets[group] : 0;
  const int first = value_of(traits, integers[0]);
  auto is_like_first = [&](int8_t integer) { return value_of(traits, integer) == first; };
  if (float(first) * scale + offset == 0 && std::all_of(integers, integers + count, is_like_first)) return {};
  return {.scale = scale, .offset = offset / float(traits.centre)};
}

// What must fit int16: a group's larger factor, or with exact sums a whole weight.
double size_of(const Format& format, const Factors& factors) {
  const double scale = std::fabs(factors.scale);
  const double offset = std::fabs(factors.offset);
  if (format.arithmetic != Arithmetic::exact_groups) return std::max(scale, offset);
  const int room = kLargestExactWeight / kTraits[format.id].centre - 1;  // rounding the two may add 1
  return (scale + offset) * (kLargestMultiplier / room);
}

// To the nearest, and ties to even, for magnitudes below 2^22.
float rounded(float value) { return value + 0x1.8p23f - 0x1.8p23f; }

}  // namespace

ChannelScale to_multipliers(const Format& format, const GroupedRow& row, const Plain& to) {
  const Traits& traits = kTraits[format.id];
  const int count = int(ceil_div(row.ic, row.group_size));
  double largest = 0;
  for (int group = 0; group < count; ++group)
    largest = std::max(largest, size_of(format, factors_of(traits, row, group)));
  const int exponent = int(std::max(std::ceil(std::log2(largest / kLargestMultiplier)), kSmallestExponent));
  const double inverse = std::ldexp(1.0, -exponent);

  // The format may have smaller groups than the row, and then repeats their multipliers.
  const int repeats = int(ceil_div(row.group_size, format.group_size));
  const int format_groups = int(format.groups(row.ic));
  const float steps = float(1 << traits.bits);  // in the range of a group's weights
  int coarse = 0;
  int lost = 0;
  for (int group = 0; group < count; ++group) {
    const Factors factors = factors_of(traits, row, group);
    const auto scale = float(factors.scale * inverse);
    const auto offset = float(factors.offset * inverse);
    const float size = std::max(std::fabs(scale), std::fabs(offset));
    const float error = std::max(std::fabs(rounded(scale) - scale), std::fabs(rounded(offset) - offset));
    coarse += error * steps > 2 * size;
    lost += size != 0 && rounded(size) == 0;
    for (int at = group * repeats; at < std::min((group + 1) * repeats, format_groups); ++at) {
      to.multipliers[at] = int16_t(rounded(scale));
      if (row.offsets) to.offsets[at] = int16_t(rounded(offset));
    }
  }
  return {.value = std::ldexp(1.0f, exponent),
          .is_far_apart = coarse * kCoarseOneIn >= count || lost * kLostOneIn >= count};
}

void integers_to_values(const Traits& traits, int count, int8_t* integers) {
  for (int i = 0; traits.has_table && i < count; ++i) integers[i] = int8_t(value_of(traits, integers[i]));
}

}  // namespace intelgemm
