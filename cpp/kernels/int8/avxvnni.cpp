#include "kernels/avx2.h"

#include "kernels/int8/dot.h"
#include "kernels/int8/listed.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void avxvnni_int8(const Dot& d) { dot_with_lists<AvxVnni, dot<AvxVnni>>(d); }
void avxvnni_values(const Dot& d) { dot_values<AvxVnni>(d); }

}  // namespace intelgemm
