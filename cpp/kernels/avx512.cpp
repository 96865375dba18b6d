// The tables of the families with 512-bit vectors. They share all but their multiplies.
#include "kernels/avx512.h"

#include "kernels/amx.h"
#include "kernels/family.h"
#include "kernels/multiplies.h"

namespace intelgemm {
namespace {

constexpr Kernels with_tiles(Kernels kernels) {
  kernels.enter = configure_tiles;
  kernels.leave = restore_tiles;
  return kernels;
}

}  // namespace

constexpr Kernels kAvx512 = family<Avx512, avx512_int8, avx512_values, avx512_groups>();
constexpr Kernels kVnni = family<Vnni, vnni_int8, vnni_values, vnni_groups>();
constexpr Kernels kAmx = with_tiles(family<Amx, amx_int8, amx_values, amx_groups>());

}  // namespace intelgemm
