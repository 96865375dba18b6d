#include "kernels/vnni.h"

#include "kernels/family.h"

constexpr intelgemm::Kernels intelgemm::kVnni = family<Vnni>();
