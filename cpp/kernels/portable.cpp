// The table of the portable family.
#include "kernels/portable.h"

#include "kernels/family.h"
#include "kernels/multiplies.h"

namespace intelgemm {

namespace {
constexpr Multiplies kPortableDots = {.int8 = portable_int8,
                                      .values = portable_values,
                                      .levels = portable_levels,
                                      .groups = portable_groups,
                                      .exact_groups = portable_exact_groups};
}  // namespace

constexpr Kernels kPortable = family<Portable, kPortableDots>();

}  // namespace intelgemm
