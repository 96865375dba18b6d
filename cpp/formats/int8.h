// 8-bit weights with one scale for each channel. A quad is [16 channels][4 inputs] bytes of w + 128,
// which VNNI and AMX multiply as it lies. Its kernels are in kernels/int8.
#pragma once

#include "formats/format.h"

namespace intelgemm {

constexpr int kInt8QuadBytes = kPanelWidth * kQuadInputs;
constexpr int kInt8CutQuads = 16;  // AMX multiplies this many at once

extern const Format kInt8;

}  // namespace intelgemm
