// Selects the positions with the highest scores, among very many.
//
// A *rank* is an integer that is higher for a higher score, and then for an earlier position. Even a NaN has
// its place in that order, and no rank is 0. A *cut* is a rank that somewhat more than the wanted number
// reach. Those are the *candidates*, and only they need be put in order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/sizes.h"
#include "kernels/kernels.h"

namespace intelgemm {

inline uint64_t rank_of(float score, int position) {
  constexpr uint32_t kSign = 1u << 31;
  const auto bits = load<uint32_t>(&score);
  const uint32_t ordered = bits & kSign ? ~bits : bits | kSign;
  return uint64_t(ordered) << 32 | ~uint32_t(position);
}

// One row's selection. `scratch` has room for all its ranks, and `out` gets the positions in rising order.
struct Selection {
  uint64_t* ranks;  // for each position
  int count;
  int wanted;  // at most `count`
  int parts;   // into which threads cut the positions

  // A part's first position, which starts a block, and its end.
  std::pair<int, int> range_of(int part) const;

  // All of it on one thread.
  void select(uint64_t* scratch, int32_t* out) const { select_from(estimated_cut(), scratch, out); }

  // Or each part copies its candidates to the start of its range of `sifted`, and then one thread selects.
  void sift(int part, uint64_t* sifted) const;
  void select_sifted(const uint64_t* sifted, uint64_t* scratch, int32_t* out) const;

 private:
  uint64_t estimated_cut() const;
  void select_from(uint64_t cut, uint64_t* scratch, int32_t* out) const;
};

}  // namespace intelgemm
