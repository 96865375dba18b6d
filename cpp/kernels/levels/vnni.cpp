#include "kernels/avx512.h"

#include "kernels/levels/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void vnni_levels(const Dot& d) { dot_levels<Vnni>(d, vnni_int8); }

}  // namespace intelgemm
