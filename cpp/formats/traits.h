// One row of traits for each weight format. The layout, the kernels and Python all follow from these.
#pragma once

#include <cstdint>

namespace intelgemm {

// A weight's stored bits give its *code*, directly or through a table. Its integer is the code less the
// format's *centre*, so that no code is negative.
struct Traits {
  const char* name;  // pickles store it
  int bits;          // 2 to 6, or 8
  // It has groups of each power of two in this range, which is 16 alone or lies within 32 to 128.
  int smallest_group, largest_group;
  int centre;  // a power of two, and every code is below twice this
  // With `int8+`, a row's bytes reach this many times its mean magnitude. Coarser weights hide coarser rows.
  float reach;
  bool has_table = false;  // its groups then have no offsets
  uint8_t table[16] = {};  // the code for each value of 4 stored bits
};

constexpr Traits kTraits[] = {
    {"int8", 8, 0, 0, 128, 4},      // see int8.h; all the others are in groups.h
    {"4-bit", 4, 32, 128, 8, 6},    // Q4_0, Q4_1, Q4_K, GPTQ and AWQ
    {"5-bit", 5, 32, 128, 16, 4},   // Q5_0, Q5_1 and Q5_K
    {"6-bit", 6, 16, 16, 32, 4},    // Q6_K
    {"8-bit", 8, 32, 128, 128, 4},  // Q8_0
    // MXFP4 and NVFP4. Their integers are twice the values of the 4-bit float E2M1.
    {"fp4", 4, 32, 128, 16, 6, true, {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4}},
    {"nvfp4", 4, 16, 16, 16, 6, true, {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4}},
    {"2-bit", 2, 16, 16, 2, 6},  // Q2_K
    {"3-bit", 3, 16, 16, 4, 6},  // Q3_K
    // IQ4_NL and IQ4_XS
    {"iq4",
     4,
     32,
     32,
     128,
     6,
     true,
     {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241}},
};

// An index into kTraits. Each kernel family has a multiply for each.
enum FormatId : uint8_t { kInt8Id, kFirstGroupedId };
constexpr int kFormatCount = sizeof kTraits / sizeof kTraits[0];

}  // namespace intelgemm
