#include "kernels/avx2.h"

#include "kernels/groups/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void avxvnni_groups(const Dot& d) { dot_groups<AvxVnni>(d); }

}  // namespace intelgemm
