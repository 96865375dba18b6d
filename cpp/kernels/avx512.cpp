#include "kernels/avx512.h"

#include "kernels/family.h"

constexpr intelgemm::Kernels intelgemm::kAvx512 = family<Avx512>();
