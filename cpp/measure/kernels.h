// The kernels that only measurements use. They follow the rules of kernels/kernels.h.
#pragma once

#include "kernels/kernels.h"

namespace intelgemm {

// A plain read, against which the multiply is measured.
struct Read {
  int streams;  // 1, 2, 4, 8, 12 or 16
  Hint hint;
  int distance;  // bytes from each line to the one that is prefetched
};

struct MeasuringKernels {
  // Returns a checksum, so that no load can be left out.
  uint32_t (*read)(const uint8_t* data, int64_t bytes, const Read& how);
  // The baseline's multiply, of two panels whose quads alternate in memory.
  void (*dot_paired)(const Dot&);
};

// All but the last exist only on x86-64. AMX has none, and is measured beside VNNI's.
extern const MeasuringKernels kVnniMeasuring, kAvxVnniMeasuring, kAvx512Measuring, kAvx2Measuring,
    kPortableMeasuring;

}  // namespace intelgemm
