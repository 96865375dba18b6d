#include "formats/groups.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>

namespace intelgemm {
namespace {

constexpr uint32_t kEachByte = 0x01010101;
constexpr int kHeaderShifts = 3;

// Calls visit(line, shift in it, quad, shift in the code, mask) for each part of a unit's codes.
template <FormatId Id, class Visit>
void for_each_field(Visit&& visit) {
  for (int quad = 0; quad < kUnitQuads; ++quad) {
    Id == kBits8Id ? visit(quad, 0, quad, 0, 0xFFu) : visit(quad / 2, quad % 2 * 4, quad, 0, 0xFu);
    if (Id == kBits5Id) visit(4, quad, quad, 4, 1u);
    if (Id == kBits6Id) visit(4 + quad / 4, quad % 4 * 2, quad, 4, 3u);
  }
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
  const int64_t groups = format.groups(ic), in_header = groups_in_unit(format.id);
  const int64_t step = format.header_bytes + (format.unit_bytes << format.header_shift);
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t at = group / in_header * step + group % in_header * format.header_bytes / in_header;
    for (int channel = 0; channel < channels; ++channel) {
      visit(rows.multipliers[channel * groups + group], at + 2 * channel);
      if (format.has_offsets)
        visit(rows.offsets[channel * groups + group], at + kMultipliersBytes + 2 * channel);
    }
  }
}

// With fp4, the plain integer is the nibble less 8.
template <FormatId Id>
void pack(const Format& format, const Plain& rows, int channels, int64_t ic, uint8_t* panel) {
  constexpr int kBits = stored_bits(Id);
  std::memset(panel, 0, size_t(format.bytes_of(int(ceil_div(ic, kQuadInputs)))));
  for_each_factor(format, rows, channels, ic,
                  [&](int16_t value, int64_t at) { std::memcpy(panel + at, &value, 2); });
  for_each_unit(format, ic, [&](int64_t first, int inputs, int64_t at) {
    for (int channel = 0; channel < channels; ++channel) {
      uint32_t quads[kUnitQuads] = {}, lines[kBits] = {};
      const int8_t* from = rows.weights + channel * ic + first;
      inputs == kUnitInputs ? std::memcpy(quads, from, kUnitInputs)
                            : std::memcpy(quads, from, size_t(inputs));
      for_each_field<Id>([&](int line, int shift, int quad, int low, uint32_t mask) {
        lines[line] |= ((quads[quad] ^ kEachByte << (kBits - 1)) >> low & mask * kEachByte) << shift;
      });
      for (int line = 0; line < kBits; ++line)
        std::memcpy(panel + at + line * kLine + channel * kQuadInputs, lines + line, kQuadInputs);
    }
  });
}

template <FormatId Id>
void unpack(const Format& format, const uint8_t* panel, int channels, int64_t ic, const Plain& rows) {
  for_each_factor(format, rows, channels, ic,
                  [&](int16_t& value, int64_t at) { std::memcpy(&value, panel + at, 2); });
  for_each_unit(format, ic, [&](int64_t first, int inputs, int64_t at) {
    for (int channel = 0; channel < channels; ++channel) {
      uint32_t quads[kUnitQuads] = {};
      for_each_field<Id>([&](int line, int shift, int quad, int low, uint32_t mask) {
        uint32_t word;
        std::memcpy(&word, panel + at + line * kLine + channel * kQuadInputs, kQuadInputs);
        quads[quad] |= (word >> shift & mask * kEachByte) << low;
      });
      const auto* codes = reinterpret_cast<const uint8_t*>(quads);
      for (int i = 0; i < inputs; ++i)
        rows.weights[channel * ic + first + i] = int8_t(codes[i] - (1 << (stored_bits(Id) - 1)));
    }
  });
}

template <FormatId Id>
constexpr std::array<Format, 2 * kHeaderShifts> variants() {
  std::array<Format, 2 * kHeaderShifts> all{};
  for (int i = 0; i < 2 * kHeaderShifts; ++i) {
    const int shift = i / 2, offsets = i % 2;
    Format& format = all[size_t(i)];
    format.id = Id;
    format.cut_quads = kSegmentUnits * kUnitQuads;
    format.read_quads = 1;
    format.sum_words = 2;
    format.unit_shift = 3;
    format.unit_bytes = stored_bits(Id) * kLine;
    format.header_shift = shift;
    format.header_bytes = groups_in_unit(Id) * (1 + offsets) * kMultipliersBytes;
    format.group_size = (kUnitInputs << shift) / groups_in_unit(Id);
    format.has_offsets = offsets;
    format.pack = pack<Id>;
    format.unpack = unpack<Id>;
  }
  return all;
}

}  // namespace

const Format& grouped_format(FormatId id, int64_t group_size, bool has_offsets) {
  static constexpr std::array kFormats = {variants<kBits4Id>(), variants<kBits5Id>(), variants<kBits6Id>(),
                                          variants<kBits8Id>(), variants<kFp4Id>()};
  for (int shift = id == kBits6Id ? 0 : kHeaderShifts - 1; shift >= 0; --shift) {
    const Format& format = kFormats.at(size_t(id - kBits4Id))[size_t(2 * shift + has_offsets)];
    if (group_size % format.group_size == 0) return format;
  }
  throw std::invalid_argument("no format has groups of that size");
}

}  // namespace intelgemm
