// The tables of the families with 256-bit vectors. They share all but their multiplies.
#include "kernels/avx2.h"

#include "kernels/family.h"
#include "kernels/multiplies.h"

namespace intelgemm {
namespace {

constexpr Multiplies kAvx2Dots = {.int8 = avx2_int8,
                                  .values = avx2_values,
                                  .levels = avx2_levels,
                                  .groups = avx2_groups,
                                  .exact_groups = avx2_exact_groups};
constexpr Multiplies kAvxVnniDots = {.int8 = avxvnni_int8,
                                     .values = avxvnni_values,
                                     .levels = avxvnni_levels,
                                     .groups = avxvnni_groups,
                                     .exact_groups = avxvnni_exact_groups};

}  // namespace

constexpr Kernels kAvx2 = family<Avx2, kAvx2Dots>();
constexpr Kernels kAvxVnni = family<AvxVnni, kAvxVnniDots>();

}  // namespace intelgemm
