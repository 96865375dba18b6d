#include "kernels/portable.h"

#include "measure/loops.h"

namespace intelgemm {

constexpr MeasuringKernels kPortableMeasuring = {.read = read<Generic>,
                                                 .dot_paired = portable_dot<kPairedQuadStep>};

}  // namespace intelgemm
