#include "kernels/avx2.h"

#include "measure/loops.h"

namespace intelgemm {

constexpr MeasuringKernels kAvx2Measuring = {.read = read<Ymm>, .dot_paired = dot_paired<Avx2>};
constexpr MeasuringKernels kAvxVnniMeasuring = {.read = read<Ymm>, .dot_paired = dot_paired<AvxVnni>};

}  // namespace intelgemm
