#include "kernels/portable.h"

#include "kernels/family.h"

constexpr intelgemm::Kernels intelgemm::kPortable =
    family<Portable, portable_dot<>, portable_dot<kInt8QuadBytes, true>>();
