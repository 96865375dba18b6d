// One unit of weights with groups, times some rows. formats/groups.h has the terms.
//
// Each row and channel has a *running* sum in float32, to which each group adds its exact integer sum times
// its multiplier. The unit's codes are unpacked into registers once, and all the rows pass over them.
#pragma once

#include "formats/groups.h"
#include "kernels/codes.h"
#include "kernels/groups/encode.h"
#include "kernels/groups/factors.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// One unit of some panels, and the rows that it multiplies.
struct UnitWork {
  const uint8_t *header, *codes;  // of the first panel
  int64_t panel_step;
  const uint8_t* x;  // the first row's EncodedUnit
  int64_t x_stride;
  int rows;
  float* running;  // [rows][panels][16]

  const EncodedUnit& row(int index) const {
    return *reinterpret_cast<const EncodedUnit*>(x + index * x_stride);
  }
  IG_INLINE void skip_panels(int count) {
    header += count * panel_step;
    codes += count * panel_step;
    running += count * rows * kPanelWidth;
  }
};

// Without VNNI, a code of 8 bits is multiplied as two *slices*, so that no pair of products saturates.
// It is slope * high + low. Without a table, those are its nibbles. With one, `high` is the stored bits.
struct Slices {
  int slope = 16;
  int largest_low = 15;
  uint8_t lows[16] = {};

  constexpr explicit Slices(const Traits& traits) {
    if (!traits.has_table) return;
    for (int i = 1; i < 16; ++i) slope = smaller(slope, traits.table[i] / i);
    for (int i = 0; i < 16; ++i) {
      lows[i] = uint8_t(traits.table[i] - slope * i);
      if (lows[i] > largest_low) largest_low = lows[i];
    }
  }
};

template <class M, FormatId Id, bool Offsets>
class Unit {
  using V = typename M::V;
  using Words = typename V::Words;
  // Without VNNI, products are added as int16 for as long as they fit. Codes of 8 bits go as two slices.
  static constexpr int kSlices = !M::kHasVnni && kTraits[Id].centre > 64 ? 2 : 1;
  static constexpr int kQuads = kUnitQuads / groups_in_unit(Id);  // in a group
  static constexpr Slices kSliced{kTraits[Id]};
  // For each slice, a *run* is the quads whose products fit an int16.
  static constexpr int kLowSliceRun = kSliced.largest_low < 16 ? 8 : 4;
  static constexpr int kRuns[2] = {smaller(kSlices == 1 ? 64 / kTraits[Id].centre : kLowSliceRun, kQuads),
                                   kQuads};
  static_assert(kSlices == 1 || kSliced.largest_low < 32);

 public:
  static constexpr int kMaxPanels = V::kBytes == kLine && kSlices == 1 ? 2 : 1;

  template <int Panels>
  IG_INLINE void multiply(const UnitWork& work) {
    for (int lane = 0; lane < kPanelWidth; lane += V::kLanes) {
      multiply_group<Panels, 0>(work, lane);
      if constexpr (groups_in_unit(Id) == 2) multiply_group<Panels, 1>(work, lane);
    }
  }

 private:
  // One group, for the vector of channels that starts at `lane`.
  template <int Panels, int Group>
  static IG_INLINE void multiply_group(const UnitWork& work, int lane) {
    auto unpacked = [&](int slice, int panel, int quad) IG_LAMBDA {
      const uint8_t* const stored = work.codes + panel * work.panel_step + 4 * lane;
      if constexpr (kSlices == 1) return codes_of<V, Id>(stored, unsigned(Group * kQuads + quad));
      const Words bits = bits_of<V, Id>(stored, unsigned(Group * kQuads + quad));
      if constexpr (kTraits[Id].has_table) return slice == 0 ? V::look_up(kSliced.lows, bits) : bits;
      return bits >> 4 * slice & 0x0F0F0F0Fu;
    };
    Factors<V, Offsets> factors[Panels];
    unroll<Panels>([&](int panel) IG_LAMBDA {
      factors[panel].read(work.header + panel * work.panel_step + 2 * lane, Group);
    });
    UnitWork left = work;
    auto take_rows = [&](auto count, auto&& codes) IG_LAMBDA {
      Words sums[count.value][Panels];
      sum_products<count.value, Panels, Group>(left, codes, sums);
      unroll<count.value * Panels>([&](int i) IG_LAMBDA {
        const int row = i / Panels, panel = i % Panels;
        factors[panel].add(sums[row][panel], left.row(row).start_as_float[Group],
                           left.running + i * kPanelWidth + lane);
      });
      left.x = opaque(left.x + count * left.x_stride);
      left.running += count * Panels * kPanelWidth;
      left.rows -= count;
    };
    // Two slices would not stay in the registers, and one row needs each only once.
    if (kSlices == 2 && left.rows == 1) return take_rows(Constant<1>{}, unpacked);
    Words held[kSlices][Panels][kQuads];
    auto codes = [&](int slice, int panel, int at) IG_LAMBDA -> Words& { return held[slice][panel][at]; };
    unroll<Panels * kQuads * kSlices>([&](int i) IG_LAMBDA {
      const int slice = i % kSlices, quad = i / kSlices % kQuads, panel = i / kSlices / kQuads;
      codes(slice, panel, quad) = unpacked(slice, panel, quad);
    });
    // Several rows at once, since each one's additions wait for each other.
    constexpr int kTallest = M::kHasVnni ? 4 : 2;
    while (left.rows >= kTallest) take_rows(Constant<kTallest>{}, codes);
    if constexpr (kTallest > 2) {
      if (left.rows >= 2) take_rows(Constant<2>{}, codes);
    }
    if (left.rows > 0) take_rows(Constant<1>{}, codes);
  }

  // Sets `sums` to the exact sums of a group. codes(slice, panel, quad) gives its codes.
  template <int Rows, int Panels, int Group, class Codes>
  static IG_INLINE void sum_products(const UnitWork& work, Codes&& codes, Words (&sums)[Rows][Panels]) {
    [[maybe_unused]] typename V::Shorts narrow[kSlices][Rows][Panels];
    unroll<kQuads * Rows>([&](int i) IG_LAMBDA {
      const int quad = i / Rows, row = i % Rows;
      const Words x = Words{} + load<uint32_t>(work.row(row).q + (Group * kQuads + quad) * kQuadInputs);
      unroll<Panels>([&](int panel) IG_LAMBDA {
        Words& sum = sums[row][panel];
        if (quad == 0) sum = Words{} + uint32_t(work.row(row).start[Group]);
        if constexpr (M::kHasVnni) {
          sum = M::accumulate(sum, codes(0, panel, quad), x);
        } else {
          unroll<kSlices>([&](auto slice) IG_LAMBDA {
            constexpr int kRun = kRuns[slice.value];
            auto& part = narrow[slice][row][panel];
            const auto products = V::multiply_pairs(codes(slice, panel, quad), x);
            part = quad % kRun == 0 ? products : part + products;
            V::keep_in_order(part);
            if (quad % kRun == kRun - 1)
              sum += V::add_halves(part) * uint32_t(slice.value ? kSliced.slope : 1);
          });
        }
      });
    });
  }
};

}  // namespace
}  // namespace intelgemm
