// The form in which the vector families' multiply of exact groups reads a row: its bytes, and then its list.
// The list's counts leave most of their lines free, so the second half of those holds each unit's UnitSums.
#pragma once

#include "formats/groups.h"
#include "kernels/int8/spill.h"
#include "kernels/lists.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

constexpr int kSummedSize = 2;  // bytes for each activation, without outliers

// Without VNNI, codes of 8 bits need rows whose large pairs have been spilled, as int8/spill.h explains.
template <class M>
constexpr bool spills_for(FormatId id) {
  return !M::kHasVnni && kTraits[id].centre > 64;
}

// With VNNI, the products of a unit of 4 bits start from `start`, as if each code were this much smaller.
// Their sum then fits an int16, so that one instruction scales it and adds it.
constexpr int kNarrowingCode = 7;
template <class M>
constexpr bool narrows_for(FormatId id) {
  return M::kHasVnni && kTraits[id].centre == 8;
}

// What multiplies a group's multiplier and its base, given the sum of its activations.
constexpr uint32_t sum_word(int sum, bool narrows) {
  return uint32_t(sum) << 16 | (narrows ? uint16_t(kNarrowingCode * sum) : 0u);
}

struct UnitSums {
  uint32_t of_groups[2];  // each a sum_word
  int32_t start;
  int32_t unused;
};

// From the start of a row to its first UnitSums.
constexpr int64_t unit_sums_offset(int64_t lines) {
  return lines * (2 * kLine - kLine / kUnitInputs * int64_t(sizeof(UnitSums)));
}

// Returns an offset of zero, since each group has its own sum. A list entry's note is the factor of its
// products.
template <class M>
int32_t encode_with_sums(const Encode& e) {
  using V = typename M::V;
  constexpr int kHalfUnit = kUnitInputs / 2;
  if (spills_for<M>(e.format)) {
    Spilling<V>::encode(e);
  } else {
    if (e.high) list_outliers<V>(e, e.row + e.lines * kLine, [](int, uint32_t) { return 1 << kHighShift; });
    __builtin_memcpy(e.row + e.first, e.q, size_t(e.count));
  }
  const bool has_two_groups = groups_in_unit(e.format) == 2;
  const bool narrows = narrows_for<M>(e.format);
  UnitSums* unit = reinterpret_cast<UnitSums*>(e.row + unit_sums_offset(e.lines)) + e.first / kUnitInputs;
  for (const int8_t *q = e.q, *end = q + e.count; q != end; q += kLine) {
    int32_t parts[kLine / 4];
    for (int at = 0; at < kLine; at += V::kBytes)
      store(parts + at / 4, V::sum_bytes(load<typename V::Words>(q + at) ^ 0x80808080u));
    auto sum_from = [&](int at) IG_LAMBDA {
      const int32_t* const four = parts + at / 4;
      return four[0] + four[1] + four[2] + four[3] - 128 * kHalfUnit;
    };
    for (int at = 0; at < kLine; at += kUnitInputs, ++unit) {
      const int second = sum_from(at + kHalfUnit);
      const int first = sum_from(at) + (has_two_groups ? 0 : second);
      unit->of_groups[0] = sum_word(first, narrows);
      unit->of_groups[1] = sum_word(second, narrows);
      unit->start = -kNarrowingCode * first;
    }
  }
  return 0;
}

}  // namespace
}  // namespace intelgemm
