// AVX-512BW without VNNI: Skylake-SP.
#include "kernels/family.h"
#include "kernels/spill.h"
#include "kernels/zmm.h"

namespace intelgemm {
namespace {

struct Avx512 : Spilling<Zmm> {
  static constexpr int kMaxRows = 6, kStreamedRows = 8;
  static constexpr int panels(int) { return 4; }
};

}  // namespace

constexpr Kernels kAvx512 = family<Avx512>("avx512", dot_with_spills<Avx512>, dot_paired_with_spills<Avx512>);

}  // namespace intelgemm
