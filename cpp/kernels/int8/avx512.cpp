#include "kernels/avx512.h"

#include "kernels/int8/dot.h"
#include "kernels/int8/listed.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void avx512_int8(const Dot& d) { dot_with_lists<Avx512, dot<Avx512>>(d); }
void avx512_values(const Dot& d) { dot_values<Avx512>(d); }

}  // namespace intelgemm
