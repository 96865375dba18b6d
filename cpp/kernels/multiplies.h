// Each family's multiplies. They are most of the build, so each format's folder has a file for each family.
//
// These and the families' tables are the only names that leave a kernel file. Nothing but a table may refer
// to them, since they need their family's instructions.
#pragma once

#include "kernels/kernels.h"

namespace intelgemm {

using DotKernel = void(const Dot&);

// int8 weights, with the rows' lists. Attention's scores are such a product too. In int8/.
DotKernel amx_int8, vnni_int8, avxvnni_int8, avx512_int8, avx2_int8, portable_int8;
// Attention's second product, which has signed weights and unsigned rows. In int8/.
DotKernel amx_values, vnni_values, avxvnni_values, avx512_values, avx2_values, portable_values;
// Weights with groups, in any of their formats. In groups/.
DotKernel amx_groups, vnni_groups, avxvnni_groups, avx512_groups, avx2_groups, portable_groups;

}  // namespace intelgemm
