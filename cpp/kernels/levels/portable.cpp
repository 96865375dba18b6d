#include "kernels/portable.h"

#include "kernels/levels/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void portable_levels(const Dot& d) { dot_levels<Portable>(d, portable_int8); }

}  // namespace intelgemm
