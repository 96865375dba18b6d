#include "kernels/avx512.h"

#include "kernels/groups/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void vnni_groups(const Dot& d) { dot_groups<Vnni>(d); }

}  // namespace intelgemm
