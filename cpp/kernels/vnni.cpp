#include "kernels/avx512.h"

#include "kernels/family.h"

constexpr intelgemm::Kernels intelgemm::kVnni = family<Vnni>();
