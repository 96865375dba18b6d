// The table of the portable family.
#include "kernels/portable.h"

#include "kernels/family.h"
#include "kernels/multiplies.h"

namespace intelgemm {

constexpr Kernels kPortable = family<Portable, portable_int8, portable_values, portable_groups>();

}  // namespace intelgemm
