#include "kernels/amx.h"

#include "kernels/levels/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void amx_levels(const Dot& d) { dot_levels<Amx>(d, amx_int8); }

}  // namespace intelgemm
