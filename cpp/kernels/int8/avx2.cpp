#include "kernels/avx2.h"

#include "kernels/int8/dot.h"
#include "kernels/int8/listed.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void avx2_int8(const Dot& d) { dot_with_lists<Avx2, dot<Avx2>>(d); }
void avx2_values(const Dot& d) { dot_values<Avx2>(d); }

}  // namespace intelgemm
