// AVX-512 VNNI: Cascade Lake and Zen 4 onwards.
#pragma once

#include "kernels/avx512.h"

namespace intelgemm {
namespace {

struct Vnni : Verbatim<Zmm> {
  using Words = V::Words;
  static constexpr Limits kLimits = kAvx512Limits;
  static constexpr bool kHasVnni = true;

  // In assembly, because GCC 12 wraps the intrinsic in two register moves.
  static INTELGEMM_INLINE Words accumulate(Words sums, Words weights, Words x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
};

}  // namespace
}  // namespace intelgemm
