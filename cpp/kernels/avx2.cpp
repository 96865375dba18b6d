// The tables of the families with 256-bit vectors. They share all but their multiplies.
#include "kernels/avx2.h"

#include "kernels/family.h"
#include "kernels/multiplies.h"

namespace intelgemm {

constexpr Kernels kAvx2 = family<Avx2, avx2_int8, avx2_values, avx2_groups>();
constexpr Kernels kAvxVnni = family<AvxVnni, avxvnni_int8, avxvnni_values, avxvnni_groups>();

}  // namespace intelgemm
