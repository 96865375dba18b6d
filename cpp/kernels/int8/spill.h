// An exact multiply for CPUs without VNNI, at the speed of the usual 7-bit one.
//
// VPMADDUBSW adds two products into an int16, and saturates. With weights up to 255, that can only
// happen where two neighbouring activations add up to more than 128 in size, which is 0.5 to 3% of
// normally distributed pairs. `encode` takes the second of such a pair out of the row and puts it
// on a list of spills, and `dot` adds the list's products afterwards. The worst row costs double.
//
// An encoded row of L lines is the activations (L lines), the number of spills before each line
// (within L more), and the spills (within 2L more).
#pragma once

#include "kernels/int8/dot.h"

namespace intelgemm {
namespace {

constexpr int kQuadsInLine = kLine / kQuadInputs;  // of activations

// V adds: add_pairs, of bytes into int16; and nonzero_words, which gives a bit for each lane.
template <class Vec>
struct Spilling {
  using V = Vec;
  using Words = typename V::Words;
  using Shorts = typename V::Shorts;
  struct Spill {
    uint32_t quad, values;
  };
  static constexpr int kEncodedSize = 4;
  static constexpr bool kHasVnni = false;

  static int32_t encode(const int8_t* q, int first, int count, uint8_t* row, int lines) {
    uint32_t* const before = reinterpret_cast<uint32_t*>(row + lines * kLine) + first / kLine;
    Spill* const spills = reinterpret_cast<Spill*>(row + 2 * lines * kLine);
    if (first == 0) before[0] = 0;
    uint32_t spilled = before[0];
    for (int at = 0; at < count; at += kLine) {
      uint32_t values[kQuadsInLine], quads = 0;
      unroll<kLine / V::kBytes>([&](auto part) INTELGEMM_LAMBDA {
        const Shorts pairs = load<Shorts>(q + at + part * V::kBytes), sum = V::add_pairs(pairs);
        const Shorts taken = pairs & ((sum < 0 ? -sum : sum) > 128) & int16_t(0xFF00);
        store(row + first + at + part * V::kBytes, pairs ^ taken);
        store(values + part * V::kLanes, taken);
        quads |= V::nonzero_words(Words(taken)) << part * V::kLanes;
      });
      for (; quads != 0; quads &= quads - 1) {
        const int quad = __builtin_ctz(quads);
        spills[spilled++] = {uint32_t((first + at) / kQuadInputs + quad), values[quad]};
      }
      before[at / kLine + 1] = spilled;
    }
    return shift_correction<V>(q, count, [](int, Words) {});
  }

  // In assembly, because GCC hoists the products above the additions and runs out of registers.
  static INTELGEMM_INLINE Words accumulate(Words sums, Words weights, Words x) {
    Words products;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(products)
        : "v"(weights), "v"(x), "v"(Words{} + 0x00010001u));
    return sums;
  }
};

template <class M, int Panels, int QuadStep = kInt8QuadBytes>
void add_spills(const Dot& d, int first_panel = 0) {
  using Words = typename M::Words;
  constexpr int kParts = kInt8QuadBytes / M::V::kBytes;
  const int64_t first_line = d.first_quad / kQuadsInLine,
                end_line = ceil_div(d.first_quad + d.quads, kQuadsInLine);
  const int64_t panel_step = d.panel_step, origin = int64_t(d.first_quad) * QuadStep;
  const uint8_t *const weights = d.weights + first_panel * panel_step,
                       *row = d.x - d.first_quad * kQuadInputs + d.x_lines * kLine;
  for (int32_t *sums = d.sums + first_panel * kPanelWidth * d.rows, *end = sums + d.rows * kSumsStride;
       sums != end; sums += kSumsStride, row += d.x_stride) {
    const auto* before = reinterpret_cast<const uint32_t*>(row);
    const auto* spills = reinterpret_cast<const typename M::Spill*>(row + d.x_lines * kLine);
    const auto *spill = spills + before[first_line], *last = spills + before[end_line];
    if (spill == last) continue;
    Words totals[Panels * kParts];
    unroll<Panels * kParts>([&](auto i)
                                INTELGEMM_LAMBDA { totals[i] = load<Words>(sums + i * M::V::kLanes); });
    do {
      const Words x = Words{} + spill->values;
      const uint8_t* line = weights + (int64_t(spill->quad) * QuadStep - origin);
      unroll<Panels * kParts>([&](auto i) INTELGEMM_LAMBDA {
        constexpr int panel = i.value / kParts, part = i.value % kParts;
        totals[i] = M::accumulate(totals[i], load<Words>(line + panel * panel_step + part * M::V::kBytes), x);
      });
    } while (++spill != last);
    unroll<Panels * kParts>([&](auto i) INTELGEMM_LAMBDA { store(sums + i * M::V::kLanes, totals[i]); });
  }
}

template <class M>
void dot_with_spills(const Dot& d) {
  dot<M>(d);
  for (int first = 0; first < d.panels; first += kBundlePanels) {
    specialize<1, 2, 3, 4>(smaller(d.panels - first, kBundlePanels),
                           [&](auto panels) { add_spills<M, panels.value>(d, first); });
  }
}

}  // namespace
}  // namespace intelgemm
