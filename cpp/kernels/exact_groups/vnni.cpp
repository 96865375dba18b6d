#include "kernels/avx512.h"

#include "kernels/exact_groups/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void vnni_exact_groups(const Dot& d) { dot_exact_groups<Vnni>(d); }

}  // namespace intelgemm
