// The form in which the multiply of weights with groups reads a row.
#pragma once

#include "formats/groups.h"
#include "kernels/lists.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// A unit of a row. The codes are too large by their centre, so a group's sum starts from -centre * sum(q).
struct EncodedUnit {
  int8_t q[kUnitInputs];
  int32_t start[2];
  float start_as_float[2];
};
constexpr int kUnitsEncodedSize = 2;  // bytes for each activation, rounded up

// Returns an offset of zero, since each group has its own start.
template <class V, int Group>
int32_t encode_in_groups(const Encode& e) {
  const int centre = kTraits[e.format].centre;
  EncodedUnit* unit = reinterpret_cast<EncodedUnit*>(e.row) + e.first / kUnitInputs;
  if (e.high) {
    list_outliers<V>(e, e.row + e.lines * kUnitsEncodedSize * kLine, [](int, uint32_t values) {
      return int8_t(values) + int8_t(values >> 8) + int8_t(values >> 16) + int8_t(values >> 24);
    });
  }
  for (const int8_t *q = e.q, *end = q + e.count; q != end; q += kLine, unit += kLine / kUnitInputs) {
    int32_t parts[kLine / 4];
    for (int at = 0; at < kLine; at += V::kBytes)
      store(parts + at / 4, V::sum_bytes(load<typename V::Words>(q + at) ^ 0x80808080u));
    for (int at = 0; at < kLine; at += Group) {
      int32_t sum = -128 * Group;
      for (int i = 0; i < Group / 4; ++i) sum += parts[at / 4 + i];
      EncodedUnit& encoded = unit[at / kUnitInputs];
      const int group = at % kUnitInputs / Group;
      __builtin_memcpy(encoded.q + group * Group, q + at, Group);
      encoded.start[group] = -centre * sum;
      encoded.start_as_float[group] = float(encoded.start[group]);
    }
  }
  return 0;
}

template <class V>
int32_t encode_units(const Encode& e) {
  if (groups_in_unit(e.format) == 2) return encode_in_groups<V, kUnitInputs / 2>(e);
  return encode_in_groups<V, kUnitInputs>(e);
}

}  // namespace
}  // namespace intelgemm
