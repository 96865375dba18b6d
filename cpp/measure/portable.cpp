#include "kernels/portable.h"

#include "measure/loops.h"

constexpr intelgemm::MeasuringKernels intelgemm::kPortableMeasuring = {read<Generic>,
                                                                       portable_dot<kPairedQuadStep>};
