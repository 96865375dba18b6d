// The vector families' multiply of weights with exact groups. Each group's products are summed on their own,
// and then scaled by its multiplier, all in integers.
//
// Few rows unpack the codes in registers. Many pass over an expanded block.
#pragma once

#include "kernels/exact_groups/tile.h"
#include "kernels/exact_groups/units.h"
#include "kernels/expanded.h"
#include "kernels/steps.h"

namespace intelgemm {
namespace {

// The most rows of a tile on packed units.
template <class V>
constexpr int kPackedRows = V::kBytes / 16;

// Gives the units of a Dot, as units(panel, index).
template <class M, FormatId Id>
IG_INLINE auto packed_units(const Dot& d) {
  const UnitPlaces places(*d.format);
  const PackedUnit<M, Id> first{.header = d.weights,
                                .stored = d.weights,
                                .index = 0,
                                .shared_mask = (1 << d.format->header_shift) - 1,
                                .header_bytes = d.format->header_bytes,
                                .has_offsets = d.format->has_offsets};
  return [first, places, panel_step = d.panel_step](int panel, int index) IG_LAMBDA {
    PackedUnit<M, Id> unit = first;
    unit.header += panel * panel_step + places.header(index);
    unit.stored += panel * panel_step + places.codes(index);
    unit.index = index;
    return unit;
  };
}

template <class M, FormatId Id>
void stream_groups(const Dot& d) {
  using V = typename M::V;
  const auto units = packed_units<M, Id>(d);
  const SummedRows x = SummedRows::of(d);
  for_each_step<kStepUnits>(d, [&](const Step& step) IG_LAMBDA {
    int32_t* const sums = sums_of(d, step.panel, kExactWords);
    for_each_tile<kPackedRows<V>>(0, d.rows, [&](int row, auto height) IG_LAMBDA {
      add_units<M, height.value>(units(step.panel, step.first), step.count, x.at(row, step.first),
                                 sums + row * kExactStride, step.lanes_from(row));
    });
    // Memory stays busy through a step's few entries, and would fall idle through a whole row's.
    if (step.panel == d.panels - 1) add_lists<M>(d, step.first, step.count, units);
  });
}

// The rows of a tile of so many expanded panels. Each of its vectors takes two registers: a run and a total.
template <class M, int Panels>
constexpr int kExpandedRows = Panels > 1 ? 3 : 2 * kPackedRows<typename M::V>;

// Passes all rows over a block, in tiles of `Panels` panels.
template <class M, int Panels, class Shape>
[[gnu::noinline]] void multiply_expanded(const Dot& d, const Expanded<typename M::V, Shape>* block,
                                         int count) {
  using Unit = ExpandedUnit<typename M::V, Shape, Panels>;
  constexpr int kTallest = kExpandedRows<M, Panels>;
  const SummedRows x = SummedRows::of(d);
  auto unit_at = [=](int panel, int index) IG_LAMBDA { return Unit{block + panel * kSegmentUnits + index}; };
  // Each tile prefetches its share of its panels' next block.
  const int64_t block_bytes = d.hint == Hint::none ? 0 : UnitPlaces(*d.format).codes(count);
  const int64_t share_bytes = round_up(ceil_div(block_bytes, ceil_div(d.rows, kTallest)), kLine);
  int64_t fetched = 0;
  for_each_tile<kTallest>(0, d.rows, [&](int row, auto height) IG_LAMBDA {
    const int64_t fetch_end = smaller(fetched + share_bytes, block_bytes);
    for (int panel = 0; panel < d.panels; panel += Panels) {
      const uintptr_t next = uintptr_t(d.weights) + uintptr_t(d.ahead + panel * d.panel_step);
      for (int64_t at = fetched; at < fetch_end; at += kLine)
        unroll<Panels>([&](int i) IG_LAMBDA { prefetch<Hint::l2>(next + uintptr_t(at + i * d.panel_step)); });
      add_units<M, height.value>(unit_at(panel, 0), count, x.at(row, 0),
                                 sums_of(d, panel, kExactWords) + row * kExactStride);
    }
    fetched = fetch_end;
  });
  add_lists<M>(d, 0, count, unit_at);
}

// Each packed unit is expanded as a Source.
template <class M, FormatId Id, class Source>
void expand_and_multiply(const Dot& whole) {
  // VNNI multiplies as fast as a core loads, so the panels share each load of the rows where registers allow.
  constexpr int kWidest = M::kHasVnni && M::V::kBytes == kLine ? kBundlePanels : 1;
  alignas(kLine) Expanded<typename M::V, typename Source::S> expanded[kBundlePanels * kSegmentUnits];
  static_assert(sizeof expanded <= kExpandedBytes);
  for_each_block(whole, kSegmentUnits * kUnitQuads, [&](const Dot& block) IG_LAMBDA {
    const auto units = packed_units<M, Id>(block);
    const int count = int(ceil_div(block.quads, kUnitQuads));
    for (int panel = 0; panel < block.panels; ++panel) {
      for (int index = 0; index < count; ++index)
        expanded[panel * kSegmentUnits + index].fill(Source{units(panel, index)});
    }
    if (block.panels == kWidest) {
      multiply_expanded<M, kWidest>(block, expanded, count);
    } else {
      multiply_expanded<M, 1>(block, expanded, count);
    }
  });
}

template <class M>
IG_INLINE void dot_exact_groups(const Dot& d) {
  if (!d.accumulate) clear_sums(d, kExactWords);
  specialize_format<kFirstGroupedId, kFirstLevelsId>(d.format->id, [&](auto id) {
    if constexpr (M::kLimits.streamed_rows > 0) {
      if (d.rows <= M::kLimits.streamed_rows) return stream_groups<M, id.value>(d);
    }
    using Packed = PackedUnit<M, id.value>;
    if constexpr (Packed::S::kHasStart) {
      if (!d.format->has_offsets) return expand_and_multiply<M, id.value, MirroredUnit<Packed>>(d);
    }
    expand_and_multiply<M, id.value, Packed>(d);
  });
}

}  // namespace
}  // namespace intelgemm
