// The attention of the AMX family, without the rest of its table.
#include "kernels/amx.h"
#include "kernels/attend.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void amx_attend(const Attend& work) { attend<Zmm, amx_scores, amx_values>(work); }

}  // namespace intelgemm
