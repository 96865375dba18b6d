#include "formats/groups.h"

#include <cstring>
#include <initializer_list>

namespace intelgemm {
namespace {

constexpr int kHeaderShifts = 3;  // a header serves 1, 2 or 4 units

// Calls visit(index in the plain multipliers, where its header lies in the panel, channel).
template <class Visit>
void for_each_group(const Format& format, int channels, int64_t ic, Visit&& visit) {
  const int64_t groups = format.groups(ic);
  const int64_t in_header = groups_in_unit(format.id);
  const int64_t step = format.header_bytes + (format.unit_bytes << format.header_shift);
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t at = group / in_header * step + group % in_header * format.header_bytes / in_header;
    for (int channel = 0; channel < channels; ++channel) visit(channel * groups + group, at, channel);
  }
}

bool has_bases(const Format& format) {
  return format.has_offsets && format.arithmetic == Arithmetic::exact_groups;
}

void pack(const Format& format, const Plain& rows, int channels, int64_t ic, uint8_t* panel) {
  const int centre = kTraits[format.id].centre;
  std::memset(panel, 0, size_t(format.bytes_of(int(ceil_div(ic, kQuadInputs)))));
  for_each_group(format, channels, ic, [&](int64_t index, int64_t at, int channel) {
    const int16_t multiplier = rows.multipliers[index];
    if (has_bases(format)) {
      store(panel + at + 4 * channel, multiplier);
      store(panel + at + 4 * channel + 2, int16_t(centre * (rows.offsets[index] - multiplier)));
      return;
    }
    store(panel + at + 2 * channel, multiplier);
    if (format.has_offsets) store(panel + at + kMultipliersBytes + 2 * channel, rows.offsets[index]);
  });
  pack_units(format, rows, channels, ic, panel);
}

void unpack(const Format& format, const uint8_t* panel, int channels, int64_t ic, const Plain& rows) {
  const int centre = kTraits[format.id].centre;
  for_each_group(format, channels, ic, [&](int64_t index, int64_t at, int channel) {
    if (has_bases(format)) {
      rows.multipliers[index] = load<int16_t>(panel + at + 4 * channel);
      rows.offsets[index] =
          int16_t(load<int16_t>(panel + at + 4 * channel + 2) / centre + rows.multipliers[index]);
      return;
    }
    rows.multipliers[index] = load<int16_t>(panel + at + 2 * channel);
    if (format.has_offsets) rows.offsets[index] = load<int16_t>(panel + at + kMultipliersBytes + 2 * channel);
  });
  unpack_units(format, panel, channels, ic, rows);
}

constexpr Format variant(FormatId id, int header_shift, bool has_offsets, bool is_exact) {
  const int groups = groups_in_unit(id);
  return {.id = id,
          .arithmetic = is_exact ? Arithmetic::exact_groups : Arithmetic::groups,
          .cut_quads = (is_exact ? 1 << (kHeaderShifts - 1) : kSegmentUnits) * kUnitQuads,
          .read_quads = is_exact ? kLine / kQuadInputs : 1,
          .sum_words = 2,
          .unit_shift = __builtin_ctz(kUnitQuads),
          .unit_bytes = kTraits[id].bits * kLine,
          .header_shift = header_shift,
          .header_bytes = groups * (1 + has_offsets) * kMultipliersBytes,
          .group_size = (kUnitInputs << header_shift) / groups,
          .has_offsets = has_offsets,
          .pack = pack,
          .unpack = unpack};
}

// By id, header shift, whether it has offsets, and whether it is exact.
struct Variants {
  Format formats[kFirstLevelsId][kHeaderShifts][2][2] = {};

  constexpr Variants() {
    for (int id = kFirstGroupedId; id < kFirstLevelsId; ++id) {
      for (int shift = 0; shift < kHeaderShifts; ++shift) {
        for (const bool has_offsets : {false, true}) {
          for (const bool is_exact : {false, true})
            formats[id][shift][has_offsets][is_exact] = variant(FormatId(id), shift, has_offsets, is_exact);
        }
      }
    }
  }
};

}  // namespace

const Format* grouped_format(FormatId id, int64_t group_size, bool has_offsets, bool is_exact) {
  static constexpr Variants kVariants;
  const Traits& traits = kTraits[id];
  if (has_offsets && traits.has_table) return nullptr;
  for (int shift = kHeaderShifts - 1; shift >= 0; --shift) {
    const Format& format = kVariants.formats[id][shift][has_offsets][is_exact];
    const int size = format.group_size;
    if (traits.smallest_group <= size && size <= traits.largest_group && group_size % size == 0)
      return &format;
  }
  return nullptr;
}

}  // namespace intelgemm
