// How packed weights lie in memory. A matrix has oc output channels and ic inputs.
//
// Every format stores it as *panels* of 16 channels. A panel is a sequence of *quads*, each of which
// holds four consecutive inputs of all 16 channels. After the last quad comes the panel's *trailer*:
// a line of 16 scales, then a line of 16 biases if there are any. So one sequential read brings in all
// that the panel needs. Formats differ in how they store the quads.
#pragma once

#include <cstdint>

#include "base/assert.h"
#include "base/sizes.h"

namespace intelgemm {

// One row of traits for each weight format. The layout, the kernels and Python all follow from these.
// A weight's stored bits give its *code*, directly or through a table. Its integer is the code less the
// format's *centre*, so that no code is negative.
struct Traits {
  const char* name;  // pickles store it
  int bits;          // 2 to 6, or 8
  // It has groups of each power of two in this range, which is 16 alone or lies within 32 to 128. Without
  // groups, both are 0.
  int smallest_group, largest_group;
  int centre;  // a power of two, and every code is below twice this
  // With `int8+`, a row's bytes reach this many times its mean magnitude. Coarser weights hide coarser rows.
  float reach;
  bool has_table = false;  // its groups then have no offsets
  // The code for each value of the stored bits. Of 5 or 6 bits, the top one inverts the code of the others.
  uint8_t table[32] = {};
  bool is_chained = false;  // see levels.h
};

// int8.h describes the first, levels.h the last three, and groups.h all the others.
constexpr Traits kTraits[] = {
    {.name = "int8", .bits = 8, .smallest_group = 0, .largest_group = 0, .centre = 128, .reach = 4},
    // Q4_0, Q4_1, Q4_K, GPTQ and AWQ
    {.name = "4-bit", .bits = 4, .smallest_group = 32, .largest_group = 128, .centre = 8, .reach = 6},
    // Q5_0, Q5_1 and Q5_K
    {.name = "5-bit", .bits = 5, .smallest_group = 32, .largest_group = 128, .centre = 16, .reach = 4},
    // Q6_K
    {.name = "6-bit", .bits = 6, .smallest_group = 16, .largest_group = 16, .centre = 32, .reach = 4},
    // Q8_0
    {.name = "8-bit", .bits = 8, .smallest_group = 32, .largest_group = 128, .centre = 128, .reach = 4},
    // MXFP4. Its integers are twice the values of the 4-bit float E2M1.
    {.name = "fp4",
     .bits = 4,
     .smallest_group = 32,
     .largest_group = 128,
     .centre = 16,
     .reach = 6,
     .has_table = true,
     .table = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4}},
    // NVFP4, which has the same integers
    {.name = "nvfp4",
     .bits = 4,
     .smallest_group = 16,
     .largest_group = 16,
     .centre = 16,
     .reach = 6,
     .has_table = true,
     .table = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4}},
    // Q2_K
    {.name = "2-bit", .bits = 2, .smallest_group = 16, .largest_group = 16, .centre = 2, .reach = 6},
    // Q3_K
    {.name = "3-bit", .bits = 3, .smallest_group = 16, .largest_group = 16, .centre = 4, .reach = 6},
    // IQ4_NL and IQ4_XS
    {.name = "iq4",
     .bits = 4,
     .smallest_group = 32,
     .largest_group = 32,
     .centre = 128,
     .reach = 6,
     .has_table = true,
     .table = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241}},
    {.name = "4-bit levels",
     .bits = 4,
     .smallest_group = 0,
     .largest_group = 0,
     .centre = 128,
     .reach = 6,
     .has_table = true,
     .table = {24, 50, 68, 82, 94, 104, 114, 122, 132, 142, 152, 164, 178, 194, 214, 254},
     .is_chained = true},
    {.name = "5-bit levels",
     .bits = 5,
     .smallest_group = 0,
     .largest_group = 0,
     .centre = 128,
     .reach = 6,
     .has_table = true,
     .table = {130, 135, 140, 145, 150, 155, 161, 167, 173, 180, 187, 195, 204, 215, 229, 250}},
    {.name = "6-bit levels",
     .bits = 6,
     .smallest_group = 0,
     .largest_group = 0,
     .centre = 128,
     .reach = 6,
     .has_table = true,
     .table = {129, 131, 133, 135, 137, 139, 141, 143, 145, 147, 149, 152, 155, 158, 161, 164,
               167, 170, 173, 176, 179, 182, 186, 190, 194, 199, 204, 210, 217, 225, 236, 253}},
};
constexpr int kFormatCount = sizeof kTraits / sizeof kTraits[0];

// An index into kTraits.
enum FormatId : uint8_t { kInt8Id, kFirstGroupedId, kFirstLevelsId = kFormatCount - 3 };
static_assert(kTraits[kFormatCount - 1].smallest_group == 0, "formats with groups come before the levels");

// How a format's products are summed. Each kernel family has a multiply for each, in a folder of kernels/.
enum class Arithmetic : uint8_t {
  int8,
  levels,        // as int8, once its codes have been looked up
  groups,        // in floats that round in a fixed order, as layers were released with
  exact_groups,  // in integers, which the decoder uses
};
constexpr int kArithmeticCount = 4;

namespace {
// The code that a weight's stored bits give.
constexpr int code_of(const Traits& traits, int stored) {
  if (!traits.has_table) return stored;
  const int top_bit = traits.bits > 4 ? 1 << (traits.bits - 1) : 0;
  return stored & top_bit ? 255 - traits.table[stored - top_bit] : traits.table[stored];
}
}  // namespace

constexpr int kPanelWidth = 16;
constexpr int kQuadInputs = 4;
constexpr int64_t kMaxIc = 131072;  // 127 * 128 * ic must fit an int32
constexpr int64_t kMaxOc = 1 << 30;

// Rows of a matrix that is not packed: [channels, ic] integers, and for each group what groups.h describes.
struct Plain {
  int8_t* weights;
  int16_t* multipliers = nullptr;
  int16_t* offsets = nullptr;
  bool has_codes = false;  // for packing int8: each weight has 128 added already
};

// The layout of a panel, for one row of traits with one size of group.
struct Format {
  FormatId id;
  Arithmetic arithmetic;
  int cut_quads;   // threads may cut ic only at multiples of this many quads
  int read_quads;  // a kernel may read on to the next multiple of this
  int sum_words;   // the size of a sum, in int32s
  // Quads are stored in units of 2^unit_shift, and a header comes before each 2^header_shift units.
  int unit_shift, unit_bytes;
  int header_shift, header_bytes;
  int group_size;  // the inputs that share a multiplier, or 0
  bool has_offsets;
  // Copy one panel's quads from or to `channels` rows.
  void (*pack)(const Format&, const Plain& rows, int channels, int64_t ic, uint8_t* panel);
  void (*unpack)(const Format&, const uint8_t* panel, int channels, int64_t ic, const Plain& rows);

  int64_t bytes_of(int quads) const {
    const int64_t units = (quads + (1 << unit_shift) - 1) >> unit_shift;
    return units * unit_bytes + ((units + (1 << header_shift) - 1) >> header_shift) * header_bytes;
  }
  int64_t groups(int64_t ic) const { return group_size ? ceil_div(ic, group_size) : 0; }
  Plain rows_from(const Plain& all, int64_t row, int64_t ic) const {
    return {.weights = all.weights + row * ic,
            .multipliers = all.multipliers + row * groups(ic),
            .offsets = has_offsets ? all.offsets + row * groups(ic) : nullptr};
  }
};

// A slab is the consecutive panels of a matrix that lie on one NUMA node. All the addresses of weights
// come from here. A slab is small and is copied, so that a call follows no pointer to find them.
struct Slab {
  uint8_t* data;
  const Format* format;
  int first_panel, panels;  // among those of the whole matrix
  int quads;                // in a panel
  int oc;                   // of the whole matrix
  int node;                 // the index of the node within the team
  bool has_bias;
  bool is_rotated;       // each channel's weights were, so the rows must be too
  const int32_t* order;  // unless null, the input that each packed column takes
  const float* factors;  // unless null, what each input is multiplied by, before any rotation

  int64_t bytes_of(int some_quads) const { return format->bytes_of(some_quads); }
  int64_t panel_bytes() const { return round_up(bytes_of(quads), kLine) + (1 + has_bias) * kLine; }
  int64_t bytes() const { return panels * panel_bytes(); }
  // What a kernel may read after the last panel.
  int64_t overhang_bytes() const {
    return bytes_of(int(round_up(quads, format->read_quads))) - bytes_of(quads);
  }

  // `panel` counts from the slab's first.
  uint8_t* at(int panel, int quad = 0) const {
    INTELGEMM_ASSERT(0 <= panel && panel < panels && 0 <= quad && quad < quads);
    INTELGEMM_ASSERT(quad % format->cut_quads == 0);
    return data + panel * panel_bytes() + bytes_of(quad);
  }
  uint8_t* trailer(int panel) const { return at(panel) + round_up(bytes_of(quads), kLine); }
  int64_t first_channel(int panel) const { return int64_t(first_panel + panel) * kPanelWidth; }
  // Only the matrix's last panel can have fewer than 16.
  int channels(int panel) const {
    return oc - first_channel(panel) < kPanelWidth ? int(oc - first_channel(panel)) : kPanelWidth;
  }
};

}  // namespace intelgemm
