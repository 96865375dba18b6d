#include "formats/groups.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace intelgemm {
namespace {

constexpr int kHeaderShifts = 3;  // a header serves 1, 2 or 4 units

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

// Calls visit(a plain multiplier or offset, where it lies in the panel).
template <class Visit>
void for_each_factor(const Format& format, const Plain& rows, int channels, int64_t ic, Visit&& visit) {
  const int64_t groups = format.groups(ic);
  const int64_t in_header = groups_in_unit(format.id);
  const int64_t step = format.header_bytes + (format.unit_bytes << format.header_shift);
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t at = group / in_header * step + group % in_header * format.header_bytes / in_header;
    for (int channel = 0; channel < channels; ++channel) {
      const int64_t index = channel * groups + group;
      visit(rows.multipliers[index], at + 2 * channel);
      if (format.has_offsets) visit(rows.offsets[index], at + kMultipliersBytes + 2 * channel);
    }
  }
}

// A plain integer is the stored bits less half their range, also where they index a table.
template <FormatId Id>
void pack(const Format& format, const Plain& rows, int channels, int64_t ic, uint8_t* panel) {
  constexpr int kBits = kTraits[Id].bits;
  std::memset(panel, 0, size_t(format.bytes_of(int(ceil_div(ic, kQuadInputs)))));
  for_each_factor(format, rows, channels, ic, [&](int16_t x, auto at) { store(panel + at, x); });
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
  for_each_factor(format, rows, channels, ic, [&](int16_t& x, auto at) { x = load<int16_t>(panel + at); });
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

template <FormatId Id>
constexpr Format variant(int header_shift, bool has_offsets) {
  constexpr int kGroups = groups_in_unit(Id);
  return {.id = Id,
          .cut_quads = kSegmentUnits * kUnitQuads,
          .read_quads = 1,
          .sum_words = sizeof(double) / sizeof(int32_t),
          .unit_shift = __builtin_ctz(kUnitQuads),
          .unit_bytes = kTraits[Id].bits * kLine,
          .header_shift = header_shift,
          .header_bytes = kGroups * (1 + has_offsets) * kMultipliersBytes,
          .group_size = (kUnitInputs << header_shift) / kGroups,
          .has_offsets = has_offsets,
          .pack = pack<Id>,
          .unpack = unpack<Id>};
}

// For each header shift, without and with offsets.
template <FormatId Id>
constexpr std::array<Format, 2 * kHeaderShifts> variants() {
  std::array<Format, 2 * kHeaderShifts> all{};
  for (int i = 0; i < 2 * kHeaderShifts; ++i) all[i] = variant<Id>(i / 2, i % 2 == 1);
  return all;
}

template <size_t... Indices>
constexpr auto all_variants(std::index_sequence<Indices...>) {
  return std::array{variants<FormatId(kFirstGroupedId + Indices)>()...};
}

}  // namespace

const Format* grouped_format(FormatId id, int64_t group_size, bool has_offsets) {
  static constexpr auto kFormats = all_variants(std::make_index_sequence<kFormatCount - kFirstGroupedId>());
  const Traits& traits = kTraits[id];
  if (has_offsets && traits.has_table) return nullptr;
  for (int shift = kHeaderShifts - 1; shift >= 0; --shift) {
    const Format& format = kFormats.at(size_t(id - kFirstGroupedId))[2 * shift + has_offsets];
    const int size = format.group_size;
    if (traits.smallest_group <= size && size <= traits.largest_group && group_size % size == 0)
      return &format;
  }
  return nullptr;
}

}  // namespace intelgemm
