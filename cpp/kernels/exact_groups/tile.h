// Some rows times some units with exact groups. The totals are int32, which holds the products
// of 512 inputs. They are then added to the Dot's low and high sums.
#pragma once

#include "kernels/exact_groups/encode.h"
#include "kernels/exact_groups/units.h"
#include "kernels/lists.h"
#include "kernels/steps.h"

namespace intelgemm {
namespace {

static_assert(kStepUnits * kUnitInputs <= 512 && kSegmentUnits * kUnitInputs <= 512);

constexpr int kExactWords = 2;  // of a sum
constexpr int kExactStride = kExactWords * kSumsStride;

// From a row's first low sum to the low sums of one part of a unit.
template <class V>
constexpr int place_of_part(int part) {
  const int channel = part * V::kLanes;
  return channel / kPanelWidth * kExactWords * kPanelWidth + channel % kPanelWidth;
}

// Calls visit(index, row, part, codes) for each of `Quads` quads from `first` on, each row and each part.
template <int Rows, int Quads, class Unit, class Visit>
IG_INLINE void for_each_product(const Unit& unit, unsigned first, Visit&& visit) {
  constexpr int kParts = Unit::kParts;
  unroll<Quads>([&](int index) IG_LAMBDA {
    decltype(unit.codes(0, 0)) codes[kParts];
    unroll<kParts>([&](int part) IG_LAMBDA { codes[part] = unit.codes(first + unsigned(index), part); });
    unroll<Rows * kParts>([&](int i) IG_LAMBDA { visit(index, i / kParts, i % kParts, codes[i % kParts]); });
  });
}

// These add the products of `Quads` quads of a group, from `first` on. x_of(row, index) gives a quad's
// values, and sums_of(row) the row's UnitSums.
template <class M, int Rows, int Quads, class Unit, class XOf, class SumsOf, class Totals>
IG_INLINE void add_quads_with_vnni(const Unit& unit, int group, unsigned first, XOf&& x_of, SumsOf&& sums_of,
                                   Totals& totals) {
  using V = typename M::V;
  using Words = typename V::Words;
  using S = typename Unit::S;
  constexpr int kParts = Unit::kParts;
  Words runs[Rows][kParts];

  for_each_product<Rows, Quads>(unit, first, [&](int index, int row, int part, Words codes) IG_LAMBDA {
    Words& run = runs[row][part];
    if (index == 0) run = Words{} + (S::kHasStart ? uint32_t(sums_of(row).start) : 0u);
    run = M::accumulate(run, codes, Words{} + x_of(row, index));
  });
  // The factors come last, since a wide tile has no registers to hold them meanwhile.
  unroll<kParts>([&](int part) IG_LAMBDA {
    const Factors<V>& factors = unit.factors(group, part);
    unroll<Rows>([&](int row) IG_LAMBDA {
      Words& total = totals[row][part];
      if constexpr (S::kHasBase)
        total = M::accumulate_halves(total, factors.with_base, Words{} + sums_of(row).of_groups[group]);
      total = S::kIsNarrow ? M::accumulate_halves(total, runs[row][part], factors.multiplier)
                           : total + runs[row][part] * factors.multiplier;
    });
  });
}

template <class M, int Rows, int Quads, class Unit, class XOf, class SumsOf, class Totals>
IG_INLINE void add_quads_in_pairs(const Unit& unit, int group, unsigned first, XOf&& x_of, SumsOf&& sums_of,
                                  Totals& totals) {
  using V = typename M::V;
  using Words = typename V::Words;
  constexpr int kParts = Unit::kParts;
  constexpr int kRun = smaller(Unit::S::kRun, Quads);
  Factors<V> factors[kParts];
  unroll<kParts>([&](int part) IG_LAMBDA { factors[part] = unit.factors(group, part); });
  Words runs[Rows][kParts];  // of int16

  for_each_product<Rows, Quads>(unit, first, [&](int index, int row, int part, Words codes) IG_LAMBDA {
    Words& run = runs[row][part];
    auto products = V::multiply_pairs(codes, Words{} + x_of(row, index));
    if (index % kRun > 0) products += typename V::Shorts(run);
    V::keep_in_order(products);
    run = Words(products);
    if (index % kRun < kRun - 1) return;

    Words& total = totals[row][part];
    const Words sum = Words{} + sums_of(row).of_groups[group];
    Words scaled = V::multiply_halves(run, factors[part].multiplier);
    if (index == Quads - 1) scaled += V::multiply_halves(factors[part].with_base, sum);
    auto in_order = typename V::Shorts(total + scaled);
    V::keep_in_order(in_order);
    total = Words(in_order);
  });
}

template <class M, int Rows, int Quads, class... Arguments>
IG_INLINE void add_quads(Arguments&&... arguments) {
  if constexpr (M::kHasVnni) {
    add_quads_with_vnni<M, Rows, Quads>(arguments...);
  } else {
    add_quads_in_pairs<M, Rows, Quads>(arguments...);
  }
}

// A place in the encoded rows, at the start of a unit.
struct SummedRows {
  const uint8_t *x, *unit_sums;
  int64_t stride;

  static IG_INLINE SummedRows of(const Dot& d) {
    const uint8_t* const row = d.x - d.first_quad * kQuadInputs;
    const SummedRows start{.x = row, .unit_sums = row + unit_sums_offset(d.x_lines), .stride = d.x_stride};
    return start.at(0, d.first_quad / kUnitQuads);
  }
  IG_INLINE SummedRows at(int64_t row, int64_t unit) const {
    return {.x = x + row * stride + unit * kUnitInputs,
            .unit_sums = unit_sums + row * stride + unit * int64_t(sizeof(UnitSums)),
            .stride = stride};
  }
};

// Adds the products of `count` units to the sums.
template <class M, int Rows, class Unit>
IG_INLINE void add_units(Unit unit, int count, SummedRows rows, int32_t* sums, Lanes lanes = {}) {
  using V = typename M::V;
  using Words = typename V::Words;
  using S = typename Unit::S;
  constexpr int kParts = Unit::kParts;
  Words totals[Rows][kParts] = {};
  const uint8_t* const end = rows.at(0, count).x;
  do {
    lanes.fetch_for_a_unit<Unit::kFetchedLines>();
    unroll<S::kGroups>([&](int group) IG_LAMBDA {
      const int first = group * S::kQuads;
      auto x_of = [&](int row, int index)
                      IG_LAMBDA { return load<uint32_t>(rows.at(row, 0).x + (first + index) * kQuadInputs); };
      auto sums_of = [&](int row) IG_LAMBDA -> const UnitSums& {
        return *reinterpret_cast<const UnitSums*>(rows.at(row, 0).unit_sums);
      };
      add_quads<M, Rows, S::kQuads>(unit, group, unsigned(first), x_of, sums_of, totals);
    });
    unit.advance();
    rows.x = opaque(rows.x + kUnitInputs);
    rows.unit_sums = opaque(rows.unit_sums + sizeof(UnitSums));
  } while (rows.x != end);
  unroll<Rows * kParts>([&](int i) IG_LAMBDA {
    const Words total = totals[i / kParts][i % kParts];
    int32_t* const low = sums + i / kParts * kExactStride + place_of_part<V>(i % kParts);
    store(low, load<Words>(low) + (total & 0xFF));
    store(low + kPanelWidth, load<Words>(low + kPanelWidth) + Words(typename V::Ints(total) >> 8));
  });
}

// Adds the products of one listed quad to a row's sums. An outlier counts as much as the high sums do.
template <class M, class Unit>
IG_INLINE void add_entry(const Unit& unit, const Listed& entry, int32_t* low) {
  using V = typename M::V;
  using Words = typename V::Words;
  using S = typename Unit::S;
  constexpr int kParts = Unit::kParts;
  const unsigned quad = entry.quad % kUnitQuads;
  const bool is_spill = S::kSpills && entry.note == 1;
  const uint32_t values = entry.values;
  // Its group's sum has a spill already.
  const int sum =
      is_spill ? 0 : int8_t(values) + int8_t(values >> 8) + int8_t(values >> 16) + int8_t(values >> 24);
  const uint32_t word = sum_word(sum, S::kHasStart);
  const UnitSums sums{.of_groups = {word, word}, .start = -kNarrowingCode * sum, .unused = 0};
  auto x_of = [&](int, int) IG_LAMBDA { return values; };
  auto sums_of = [&](int) IG_LAMBDA -> const UnitSums& { return sums; };
  Words totals[1][kParts] = {};
  add_quads<M, 1, 1>(unit, int(quad / S::kQuads), quad, x_of, sums_of, totals);
  unroll<kParts>([&](int part) IG_LAMBDA {
    int32_t* const at = low + place_of_part<V>(part);
    Words total = totals[0][part];
    if constexpr (S::kSpills) {
      store(at, load<Words>(at) + (total & (is_spill ? 0xFFu : 0u)));
      total = Words(typename V::Ints(total) >> (is_spill ? 8 : 0));
    }
    store(at + kPanelWidth, load<Words>(at + kPanelWidth) + total);
  });
}

// Adds the products of the rows' lists, for `count` units from `first_unit` on. unit_at(panel, index) gives a
// unit, of one panel or of a whole bundle.
template <class M, class UnitAt>
IG_INLINE void add_lists(const Dot& d, int first_unit, int count, UnitAt&& unit_at) {
  using Unit = decltype(unit_at(0, 0));
  constexpr int kPanels = Unit::kParts * M::V::kBytes / kLine;
  if (!Unit::S::kSpills && !d.has_outliers) return;
  const int origin = d.first_quad, lines = d.x_lines, rows = d.rows;
  const int begin = origin + first_unit * kUnitQuads, end = begin + count * kUnitQuads;
  const int64_t x_stride = d.x_stride;
  const uint8_t* const lists = d.x - origin * kQuadInputs + lines * kLine;
  for (int first = 0; first < d.panels; first += kBundlePanels) {
    const int width = kPanels == kBundlePanels ? kPanels : smaller(kBundlePanels, d.panels - first);
    int32_t* sums = sums_of(d, first, kExactWords);
    for (int row = 0; row < rows; ++row, sums += kExactStride) {
      for (const Listed entry : ListPart(lists + row * x_stride, lines, begin, end)) {
        const int index = int(unsigned(entry.quad - origin) / kUnitQuads);
#pragma GCC unroll 1
        for (int panel = 0; panel < width; panel += kPanels)
          add_entry<M>(unit_at(first + panel, index), entry, sums + panel * kExactWords * kPanelWidth);
      }
    }
  }
}

}  // namespace
}  // namespace intelgemm
