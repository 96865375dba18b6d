// Sizes, and arithmetic on them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace intelgemm {

constexpr int kLine = 64;             // the bytes of a cache line
constexpr int kLinePair = 2 * kLine;  // Intel cores fetch lines in pairs, so writers keep this far apart

constexpr int kLineFloats = kLine / sizeof(float);

// Each file gets its own copies, because kernel files are compiled for wider instruction sets.
namespace {
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
}  // namespace

}  // namespace intelgemm
