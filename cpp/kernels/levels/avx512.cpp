#include "kernels/avx512.h"

#include "kernels/levels/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void avx512_levels(const Dot& d) { dot_levels<Avx512>(d, avx512_int8); }

}  // namespace intelgemm
