// Each family's multiplies. They are most of the build, so each format's folder has a file for each family.
//
// These and the families' tables are the only names that leave a kernel file. Only a table or their own
// family may refer to them, since they need its instructions.
#pragma once

#include "kernels/kernels.h"

namespace intelgemm {

using DotKernel = void(const Dot&);

// int8 weights, with the rows' lists. Attention's scores are such a product too. In int8/.
DotKernel amx_scores;  // the others take attention's first product as any other of int8
DotKernel amx_int8, vnni_int8, avxvnni_int8, avx512_int8, avx2_int8, portable_int8;
// Attention's second product, which has signed weights and unsigned rows. In int8/.
DotKernel amx_values, vnni_values, avxvnni_values, avx512_values, avx2_values, portable_values;
// Weights that stand for bytes. In levels/.
DotKernel amx_levels, vnni_levels, avxvnni_levels, avx512_levels, avx2_levels, portable_levels;
// Weights with groups, summed in integers. In exact_groups/.
DotKernel amx_exact_groups, vnni_exact_groups, avxvnni_exact_groups, avx512_exact_groups, avx2_exact_groups,
    portable_exact_groups;
// Weights with groups, summed in floats. In groups/.
DotKernel vnni_groups, avxvnni_groups, avx512_groups, avx2_groups, portable_groups;

}  // namespace intelgemm
