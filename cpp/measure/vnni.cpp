#include "kernels/avx512.h"

#include "measure/loops.h"

constexpr intelgemm::MeasuringKernels intelgemm::kVnniMeasuring = {read<Zmm>, dot_paired<Vnni>};
