// AVX-512 VNNI: Cascade Lake and Zen 4 onwards.
#include "kernels/family.h"
#include "kernels/zmm.h"

namespace intelgemm {
namespace {

struct Vnni : Verbatim<Zmm> {
  using Words = V::Words;
  static constexpr int kMaxRows = 6, kStreamedRows = 8;
  static constexpr int panels(int) { return 4; }

  // In assembly, because GCC 12 wraps the intrinsic in two register moves.
  static INTELGEMM_INLINE Words accumulate(Words sums, Words weights, Words x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
};

}  // namespace

constexpr Kernels kVnni = family<Vnni>("vnni", dot<Vnni>, dot_paired<Vnni>);

}  // namespace intelgemm
