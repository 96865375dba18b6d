#include "kernels/avxvnni.h"

#include "kernels/family.h"

constexpr intelgemm::Kernels intelgemm::kAvxVnni = family<AvxVnni>();
