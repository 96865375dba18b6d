#include "kernels/avx512.h"

#include "kernels/groups/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void avx512_groups(const Dot& d) { dot_groups<Avx512>(d); }

}  // namespace intelgemm
