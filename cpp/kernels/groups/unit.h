// One unit of weights with groups, times some rows. formats/groups.h has the terms.
//
// Each row and channel has a *running* sum in float32, to which each group adds its exact integer sum times
// its multiplier. The unit's codes are unpacked into registers once, and all the rows pass over them.
#pragma once

#include "formats/groups.h"
#include "kernels/lists.h"

namespace intelgemm {
namespace {

// A unit of a row. The codes are too large by their centre, so a group's sum starts from -centre * sum(q).
struct EncodedUnit {
  int8_t q[kUnitInputs];
  int32_t start[2];
  float start_as_float[2];
};
constexpr int kUnitsEncodedSize = 2;

template <class V, FormatId Id>
int32_t encode_units(const Encode& e) {
  constexpr int kGroup = kUnitInputs / groups_in_unit(Id);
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
    for (int at = 0; at < kLine; at += kGroup) {
      int32_t sum = -128 * kGroup;
      for (int i = 0; i < kGroup / 4; ++i) sum += parts[at / 4 + i];
      EncodedUnit& own = unit[at / kUnitInputs];
      const int group = at % kUnitInputs / kGroup;
      __builtin_memcpy(own.q + group * kGroup, q + at, kGroup);
      own.start[group] = -kTraits[Id].centre * sum;
      own.start_as_float[group] = float(own.start[group]);
    }
  }
  return 0;
}

// The stored bits of one quad, for the channels whose bytes `codes` points to.
template <class V, FormatId Id>
IG_INLINE typename V::Words bits_of(const uint8_t* codes, unsigned quad) {
  using Words = typename V::Words;
  Words bits = {};
  unroll<field_count(Id)>([&](auto index) IG_LAMBDA {
    const Field field = field_of(Id, index.value, int(quad));
    const Words line = load<Words>(codes + field.line * kLine);
    if constexpr (index.value == 0) {
      bits = line >> field.shift & field.mask;
    } else {
      const int up = field.first_bit - field.shift;
      bits |= line << (up > 0 ? up : 0) >> (up < 0 ? -up : 0) & field.mask;
    }
  });
  return bits;
}

template <class V, FormatId Id>
IG_INLINE typename V::Words codes_of(const uint8_t* codes, unsigned quad) {
  if constexpr (kTraits[Id].has_table) return V::look_up(kTraits[Id].table, bits_of<V, Id>(codes, quad));
  return bits_of<V, Id>(codes, quad);
}

// A code as slope * high + low. Without a table, those are its nibbles. With one, `high` is the stored bits.
struct Slices {
  int slope = 16, largest_low = 15;
  uint8_t lows[16] = {};
  constexpr explicit Slices(const Traits& traits) {
    for (int i = 1; traits.has_table && i < 16; ++i) slope = smaller(slope, traits.table[i] / i);
    for (int i = 0; traits.has_table && i < 16; ++i) {
      lows[i] = uint8_t(traits.table[i] - slope * i);
      if (lows[i] > largest_low) largest_low = lows[i];
    }
  }
};

// The multiplier and the offset of one group, for a vector of channels.
template <class V, bool Offsets>
struct Factors {
  using Floats = typename V::Floats;
  Floats multiplier, minus_offset;

  IG_INLINE void read(const uint8_t* header, int group) {
    multiplier = V::from_int16(header + group * (1 + Offsets) * kMultipliersBytes);
    if constexpr (Offsets) minus_offset = -V::from_int16(header + (2 * group + 1) * kMultipliersBytes);
  }
  IG_INLINE Floats added(typename V::Words sum, const float& start, Floats total) const {
    total = V::add_integer_product(__builtin_convertvector(typename V::Ints(sum), Floats), multiplier, total);
    if constexpr (!Offsets) return total;
    return V::add_integer_product(Floats(typename V::Words{} + load<uint32_t>(&start)), minus_offset, total);
  }
  IG_INLINE void add(typename V::Words sum, const float& start, float* running) const {
    store(running, added(sum, start, load<Floats>(running)));
  }
};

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
};

template <class M>
struct InVectors {
  using V = typename M::V;
  using Words = typename V::Words;

  template <FormatId Id, bool Offsets>
  class Unit {
    // Without VNNI, products are added as int16 for as long as they fit. Codes of 8 bits go as two slices.
    static constexpr int kSlices = !M::kHasVnni && kTraits[Id].centre > 64 ? 2 : 1;
    static constexpr int kQuads = kUnitQuads / groups_in_unit(Id);
    static constexpr Slices kSliced{kTraits[Id]};
    static constexpr int kCut = kSliced.largest_low < 16 ? 8 : 4;
    static constexpr int kRuns[2] = {smaller(kSlices == 1 ? 64 / kTraits[Id].centre : kCut, kQuads), kQuads};
    static_assert(kSlices == 1 || kSliced.largest_low < 32);

   public:
    static constexpr int kMaxPanels = V::kBytes == kLine && kSlices == 1 ? 2 : 1;

    template <int Panels>
    IG_INLINE void multiply(const UnitWork& work) {
      for (int lane = 0; lane < kPanelWidth; lane += V::kLanes) {
        unroll<groups_in_unit(Id)>([&](auto i) IG_LAMBDA { multiply_group<Panels, i.value>(work, lane); });
      }
    }

   private:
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
        add_products<count.value, Panels, Group>(left, codes, sums);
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

    template <int Rows, int Panels, int Group, class Codes>
    static IG_INLINE void add_products(const UnitWork& work, Codes&& codes, Words (&sums)[Rows][Panels]) {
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
};

}  // namespace
}  // namespace intelgemm
