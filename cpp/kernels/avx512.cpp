// The tables of the families with 512-bit vectors. They share all but their multiplies.
#include "kernels/avx512.h"

#include "kernels/amx.h"
#include "kernels/family.h"
#include "kernels/multiplies.h"

namespace intelgemm {
namespace {

constexpr Multiplies kAvx512Dots = {.int8 = avx512_int8,
                                    .values = avx512_values,
                                    .levels = avx512_levels,
                                    .groups = avx512_groups,
                                    .exact_groups = avx512_exact_groups};
constexpr Multiplies kVnniDots = {.int8 = vnni_int8,
                                  .values = vnni_values,
                                  .levels = vnni_levels,
                                  .groups = vnni_groups,
                                  .exact_groups = vnni_exact_groups};
// A sum that is rounded after each group gains nothing from tiles.
constexpr Multiplies kAmxDots = {.int8 = amx_int8,
                                 .values = amx_values,
                                 .levels = amx_levels,
                                 .groups = vnni_groups,
                                 .exact_groups = amx_exact_groups,
                                 .scores = amx_scores};

constexpr Kernels with_tiles(Kernels kernels) {
  // The tiles take exact groups as two matrices of int8.
  kernels.multiplies[int(Arithmetic::exact_groups)] =
      with_rows_of_int8<Amx>(kAmxDots.exact_groups, finish<Zmm, LowAndHigh>);
  kernels.enter = configure_tiles;
  kernels.leave = restore_tiles;
  return kernels;
}

}  // namespace

constexpr Kernels kAvx512 = family<Avx512, kAvx512Dots>();
constexpr Kernels kVnni = family<Vnni, kVnniDots>();
constexpr Kernels kAmx = with_tiles(family<Amx, kAmxDots>());

}  // namespace intelgemm
