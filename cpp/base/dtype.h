// The types that rows come in.
#pragma once

#include <cstdint>

namespace intelgemm {

// Numba's disk caches hold these numbers, so they never change.
enum class Dtype : uint8_t { float32, bfloat16, float16, int8 };
constexpr const char* kDtypeNames[] = {"float32", "bfloat16", "float16"};  // int8 is only for given rows

namespace {
constexpr int size_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : dtype == Dtype::int8 ? 1 : 2; }
}  // namespace

}  // namespace intelgemm
