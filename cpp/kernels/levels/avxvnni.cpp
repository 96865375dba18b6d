#include "kernels/avx2.h"

#include "kernels/levels/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void avxvnni_levels(const Dot& d) { dot_levels<AvxVnni>(d, avxvnni_int8); }

}  // namespace intelgemm
