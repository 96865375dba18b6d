// An exact multiply for CPUs without VNNI, at the speed of the usual 7-bit one.
//
// VPMADDUBSW adds two products into an int16, and saturates. With weights up to 255, that can only
// happen where two neighbouring activations add up to more than 128 in size, which is 0.5 to 3% of
// normally distributed pairs. `encode` *spills* the second of such a pair from the row to its list.
// An entry's note is the factor of its products: 1 for a spill, and 256 for outliers. The worst row costs
// double, or triple with outliers.
#pragma once

#include "kernels/int8/tile.h"
#include "kernels/lists.h"

namespace intelgemm {
namespace {

template <class Vec>
struct Spilling {
  using V = Vec;
  using Words = typename V::Words;
  using Shorts = typename V::Shorts;
  static constexpr int kEncodedSize = 1 + kListSize, kSizeWithOutliers = kEncodedSize + 2;
  static constexpr bool kHasVnni = false, kSpills = true;

  static int32_t encode(const Encode& e) {
    // Kind 0 is the spills, which leave the dense row as it is written. Kind 1 is the outliers.
    auto values_at = [q = e.q, high = e.high, dense = e.row + e.first](auto kind, int at) IG_LAMBDA {
      if constexpr (kind.value == 1) return load<Words>(high + at);
      const Shorts pairs = load<Shorts>(q + at);
      const Shorts sum = V::add_pairs(pairs);
      const Shorts spilled = pairs & ((sum < 0 ? -sum : sum) > 128) & int16_t(0xFF00);
      store(dense + at, pairs ^ spilled);
      return Words(spilled);
    };
    specialize<1, 2>(e.high ? 2 : 1, [&](auto kinds) {
      extend_list<V, kinds.value>(e.row + e.lines * kLine, e.lines, e.first, e.count, values_at,
                                  [](int kind, uint32_t) { return 1 << kind * kHighShift; });
    });
    return shift_correction<V>(e, [](int, Words) {});
  }

  // In assembly, because GCC hoists the products above the additions and runs out of registers.
  static IG_INLINE Words accumulate(Words sums, Words weights, Words x, int16_t factor = 1) {
    Words products;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(products)
        : "v"(weights), "v"(x), "v"(Shorts{} + factor));
    return sums;
  }

  // The same for two quads, given half of each weight.
  static IG_INLINE Words accumulate_two(Words sums, const Words (&halves)[2], const Words (&x)[2]) {
    Words first;
    Words second;
    asm("vpmaddubsw %4, %3, %1\n\tvpmaddubsw %6, %5, %2\n\tvpaddw %2, %1, %1\n\tvpmaddwd %7, %1, %1\n\t"
        "vpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(first), "=&v"(second)
        : "v"(halves[0]), "v"(x[0]), "v"(halves[1]), "v"(x[1]), "v"(Shorts{} + 2));
    return sums;
  }
};

}  // namespace
}  // namespace intelgemm
