#include "kernels/avx512.h"

#include "measure/loops.h"

constexpr intelgemm::MeasuringKernels intelgemm::kAvx512Measuring = {read<Zmm>, dot_paired<Avx512>};
