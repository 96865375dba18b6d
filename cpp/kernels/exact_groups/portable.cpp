#include "kernels/portable.h"

#include "kernels/exact_groups/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void portable_exact_groups(const Dot& d) { dot_exact_groups<Portable>(d); }

}  // namespace intelgemm
