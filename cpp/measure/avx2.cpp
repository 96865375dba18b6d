#include "kernels/avx2.h"

#include "measure/loops.h"

constexpr intelgemm::MeasuringKernels intelgemm::kAvx2Measuring = {read<Ymm>, dot_paired<Avx2>};
