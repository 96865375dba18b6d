#include "kernels/avx512.h"

#include "measure/loops.h"

namespace intelgemm {

constexpr MeasuringKernels kAvx512Measuring = {.read = read<Zmm>, .dot_paired = dot_paired<Avx512>};
constexpr MeasuringKernels kVnniMeasuring = {.read = read<Zmm>, .dot_paired = dot_paired<Vnni>};

}  // namespace intelgemm
