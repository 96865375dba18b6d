#include "kernels/avx512.h"

#include "kernels/exact_groups/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void avx512_exact_groups(const Dot& d) { dot_exact_groups<Avx512>(d); }

}  // namespace intelgemm
