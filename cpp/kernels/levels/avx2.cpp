#include "kernels/avx2.h"

#include "kernels/levels/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void avx2_levels(const Dot& d) { dot_levels<Avx2>(d, avx2_int8); }

}  // namespace intelgemm
