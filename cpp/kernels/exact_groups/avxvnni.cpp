#include "kernels/avx2.h"

#include "kernels/exact_groups/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void avxvnni_exact_groups(const Dot& d) { dot_exact_groups<AvxVnni>(d); }

}  // namespace intelgemm
