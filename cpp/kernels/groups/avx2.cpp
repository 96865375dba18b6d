#include "kernels/avx2.h"

#include "kernels/groups/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void avx2_groups(const Dot& d) { dot_groups<Avx2>(d); }

}  // namespace intelgemm
