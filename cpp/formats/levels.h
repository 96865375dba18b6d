// Weights of 4 to 6 bits, each of which stands for a byte, its *level*. A channel has one scale, so a row
// sums exactly as with int8. Their kernels are in kernels/levels.
//
// The levels are those that round a bell curve with the least squared error. They suit any matrix once it is
// rotated. The stored bits lie in units, as units.h says, with no headers.
//
// With 4 bits, the weights that have the same place in the quads of a unit form a *chain*. If one's stored
// bits are odd, the next one's code is *mirrored*. So 16 values reach 32 levels, and a search over the chain
// leaves a sixth less error than any table alone. That is trellis-coded quantization, with two states.
#pragma once

#include "formats/units.h"

namespace intelgemm {

constexpr uint8_t kMirror = 0xFE;  // the bits that mirroring inverts. A chain's codes are all even

// `id` is kFirstLevelsId or one after it.
const Format& levels_format(FormatId id);

}  // namespace intelgemm
