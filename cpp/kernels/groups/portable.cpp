#include "kernels/portable.h"

#include "kernels/groups/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void portable_groups(const Dot& d) { dot_groups<Portable>(d); }

}  // namespace intelgemm
