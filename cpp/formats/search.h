// Quantizes float weights to a few bits, with a scale for each group.
#pragma once

#include <cstdint>

namespace intelgemm {

// Writes one group's integers, and returns its scale, or NaN if a weight is not finite. It tries several
// scales, and keeps the one with the least squared error. A scale may be negative, since there is one more
// negative integer than positive. It fits a bfloat16, so a checkpoint of any dtype holds it exactly.
float quantize_group(const float* weights, int count, int bits, int8_t* integers);

}  // namespace intelgemm
