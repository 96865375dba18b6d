#include "kernels/avx2.h"

#include "measure/loops.h"

constexpr intelgemm::MeasuringKernels intelgemm::kAvxVnniMeasuring = {read<Ymm>, dot_paired<AvxVnni>};
