// How packed weights lie in memory. A matrix has oc output channels and ic inputs.
//
// Every format stores it as *panels* of 16 channels. A panel is a sequence of *quads*, each of which
// holds four consecutive inputs of all 16 channels. After the last quad comes the panel's *trailer*:
// a line of 16 scales, then a line of 16 biases if there are any. So one sequential read brings in all
// that the panel needs. Formats differ in how they store a quad.
#pragma once

#include "base/sizes.h"

namespace intelgemm {

constexpr int kPanelWidth = 16;
constexpr int kQuadInputs = 4;
constexpr int64_t kMaxIc = 131072;  // 127 * 128 * ic must fit an int32
constexpr int64_t kMaxOc = 1 << 30;

// Each kernel family has a multiply for each of these.
enum FormatId : uint8_t { kInt8Id, kFormatCount };

struct Format {
  FormatId id;
  int quad_bytes;
  // Threads may cut ic only at multiples of this many quads. A kernel may also read on to the next one.
  int cut_quads;
  // Copy one panel's quads from or to `channels` rows of ic weights each.
  void (*pack)(const int8_t* weights, int channels, int64_t ic, uint8_t* panel);
  void (*unpack)(const uint8_t* panel, int channels, int64_t ic, int8_t* weights);
};

}  // namespace intelgemm
