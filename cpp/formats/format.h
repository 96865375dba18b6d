// How packed weights lie in memory. A matrix has oc output channels and ic inputs.
//
// Every format stores it as *panels* of 16 channels. A panel is a sequence of *quads*, each of which
// holds four consecutive inputs of all 16 channels. After the last quad comes the panel's *trailer*:
// a line of 16 scales, then a line of 16 biases if there are any. So one sequential read brings in all
// that the panel needs. Formats differ in how they store the quads.
#pragma once

#include "base/sizes.h"
#include "formats/traits.h"

namespace intelgemm {

constexpr int kPanelWidth = 16;
constexpr int kQuadInputs = 4;
constexpr int64_t kMaxIc = 131072;  // 127 * 128 * ic must fit an int32
constexpr int64_t kMaxOc = 1 << 30;

// Rows of a matrix that is not packed: [channels, ic] integers, and for each group what groups.h describes.
struct Plain {
  int8_t* weights;
  int16_t* multipliers = nullptr;
  int16_t* offsets = nullptr;
};

struct Format {
  FormatId id;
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
    return {all.weights + row * ic, all.multipliers + row * groups(ic),
            has_offsets ? all.offsets + row * groups(ic) : nullptr};
  }
};

}  // namespace intelgemm
