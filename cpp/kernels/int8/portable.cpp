#include "kernels/portable.h"

#include "kernels/int8/listed.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void portable_int8(const Dot& d) { dot_with_lists<Portable, portable_dot<>>(d); }
void portable_values(const Dot& d) { portable_dot<kInt8QuadBytes, true>(d); }

}  // namespace intelgemm
