#include "kernels/avx512.h"

#include "kernels/int8/dot.h"
#include "kernels/int8/listed.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void vnni_int8(const Dot& d) { dot_with_lists<Vnni, dot<Vnni>>(d); }
void vnni_values(const Dot& d) { dot_values<Vnni>(d); }

}  // namespace intelgemm
