#include "kernels/avx2.h"

#include "kernels/family.h"

constexpr intelgemm::Kernels intelgemm::kAvxVnni = family<AvxVnni>();
