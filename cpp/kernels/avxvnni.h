// AVX-VNNI, which is VNNI on 256 bits without AVX-512: the E-core Xeon 6, and Alder Lake onwards.
#pragma once

#include "kernels/avx2.h"

namespace intelgemm {
namespace {

struct AvxVnni : Verbatim<Ymm> {
  using Words = V::Words;
  static constexpr Limits kLimits = kAvxVnniLimits;
  static constexpr bool kHasVnni = true;

  // Without {vex} the assembler chooses the AVX-512 encoding.
  static INTELGEMM_INLINE Words accumulate(Words sums, Words weights, Words x) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(x));
    return sums;
  }
};

}  // namespace
}  // namespace intelgemm
