// The multiply of weights with groups, for any batch and any number of streams.
//
// A running sum lasts for one segment. It is a float that rounds in a fixed order, and always to a whole
// number, which is then added exactly to a double. So the segments may be taken in any order, by any thread,
// and the bits stay the same.
#pragma once

#include "formats/groups.h"
#include "kernels/groups/outliers.h"
#include "kernels/groups/unit.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

constexpr int kRunningLines = 256;  // one for each row of each stream; they stay in L1

// Moves the running sums of one part of the panels into the Dot's sums. With `replaces`, those are not read.
template <class V, int MaxPanels>
IG_INLINE void end_segment(const Dot& d, int first_row, int rows, float* running, bool replaces) {
  using Doubles = typename V::Doubles;
  for (int panel = 0; panel < d.panels; panel += MaxPanels) {
    const int floats = smaller(MaxPanels, d.panels - panel) * kPanelWidth;
    double* sums = reinterpret_cast<double*>(d.sums) +
                   (panel / kBundlePanels * d.rows + first_row) * kSumsStride +
                   panel % kBundlePanels * kPanelWidth;
    for (int row = 0; row < rows; ++row, sums += kSumsStride, running += floats) {
      for (int at = 0; at < floats; at += V::kLanes) {
        unroll<2>([&](int half) IG_LAMBDA {
          const int lane = at + half * V::kLanes / 2;
          const Doubles values = V::to_doubles(running + lane);
          store(sums + lane, replaces ? values : values + load<Doubles>(sums + lane));
        });
        store(running + at, typename V::Floats{});
      }
    }
  }
}

// Adds the outliers of one segment of every panel. `running` holds `MaxPanels` panels of all the rows, and
// then the next ones.
template <class M, FormatId Id, bool Offsets, int MaxPanels>
IG_INLINE void add_segment_outliers(const Dot& d, int segment, int first_row, int rows, float* running) {
  const int panels = d.panels;
  auto running_of = [=](int row, int panel) IG_LAMBDA {
    const int first = panel / MaxPanels * MaxPanels;
    return running + (first * rows + row * smaller(MaxPanels, panels - first) + panel - first) * kPanelWidth;
  };
  // With 16-byte vectors, one panel already has four sums, and a bundle is only more code.
  constexpr int kWidest = M::V::kBytes > 16 ? kBundlePanels : 1;
  for (int panel = 0; panel < panels;) {
    const int width = panels - panel < kWidest ? 1 : kWidest;
    specialize<1, kWidest>(width, [&](auto known) {
      add_outliers<M, Id, Offsets, known.value>(d, segment, panel, first_row, rows, running_of);
    });
    panel += width;
  }
}

// Prefetches as many lines as a unit and its header can have, `ahead` bytes after each panel's.
template <FormatId Id, int Panels>
IG_INLINE void prefetch_unit(const UnitWork& work, Hint hint, int64_t ahead) {
  specialize<Hint::l1, Hint::l2, Hint::both>(hint == Hint::nta ? Hint::l1 : hint, [&](auto known) IG_LAMBDA {
    unroll<Panels*(kTraits[Id].bits + 1)>([&](int i) IG_LAMBDA {
      prefetch<known.value>(uintptr_t(work.codes) +
                            uintptr_t(ahead + i % Panels * work.panel_step + i / Panels * kLine));
    });
  });
}

// Each panel is cut into *parts* of whole segments, which are read side by side. A *round* takes one segment
// of each part, and a *step* one unit.
template <class M, FormatId Id, bool Offsets>
void dot_units(const Dot& d) {
  constexpr int kUnitBytes = kTraits[Id].bits * kLine;
  constexpr int kMaxPanels = Unit<M, Id, Offsets>::kMaxPanels;
  const int shift = d.format->header_shift;
  const int header_bytes = d.format->header_bytes;
  const int panels = d.panels;
  const int units = int(ceil_div(d.quads, kUnitQuads));
  const int segments = int(ceil_div(units, kSegmentUnits));
  const int64_t segment_bytes = kSegmentUnits * kUnitBytes + (kSegmentUnits >> shift) * header_bytes;
  const int rounds = d.fold > panels ? int(ceil_div(segments, d.fold / panels)) : segments;
  const int parts = int(ceil_div(segments, rounds));
  const int rows_at_once = kRunningLines / (parts * panels) / kAmxRows * kAmxRows;
  const int64_t part_bytes = rounds * segment_bytes;
  // `d.x` assumes a byte for each input. So go back to the row's start, and advance by EncodedUnits.
  const uint8_t* const first_x =
      d.x - d.first_quad * kQuadInputs + d.first_quad / kUnitQuads * int64_t(sizeof(EncodedUnit));
  const int64_t panel_step = d.panel_step;
  alignas(kLine) float running[kRunningLines * kPanelWidth];
  __builtin_memset(running, 0, size_t(smaller(rows_at_once, d.rows) * parts * panels) * kLine);
  Unit<M, Id, Offsets> unit;

  for (int first_row = 0; first_row < d.rows; first_row += rows_at_once) {
    const int rows = smaller(rows_at_once, d.rows - first_row);
    const int part_floats = rows * panels * kPanelWidth;
    const Hint hint = first_row == 0 ? d.hint : Hint::none;
    for (int round = 0; round < rounds; ++round) {
      for (int step = round * kSegmentUnits; step < smaller((round + 1) * kSegmentUnits, units); ++step) {
        const int64_t header = (step >> shift) * int64_t(header_bytes + (kUnitBytes << shift));
        const int64_t codes = step * int64_t(kUnitBytes) + ((step >> shift) + 1) * header_bytes;
        // Near its end, a part prefetches the start of the same part of the next Dot.
        const bool is_near_end = parts > 1 && codes + d.ahead >= part_bytes;
        const int64_t following = d.following ? d.following + d.ahead - part_bytes : 0;
        const int64_t ahead = is_near_end ? following : d.ahead;
        for (int part = 0, index = step; index < units && part < parts;
             ++part, index += rounds * kSegmentUnits) {
          const uint8_t* const start = d.weights + part * part_bytes;
          const uint8_t* const x = first_x + first_row * d.x_stride + index * int64_t(sizeof(EncodedUnit));
          float* const sums = running + part * part_floats;
          UnitWork work{.header = start + header,
                        .codes = start + codes,
                        .panel_step = panel_step,
                        .x = x,
                        .x_stride = d.x_stride,
                        .rows = rows,
                        .running = sums};
          int left = panels;
          for (; left >= kMaxPanels; left -= kMaxPanels) {
            prefetch_unit<Id, kMaxPanels>(work, hint, ahead);
            unit.template multiply<kMaxPanels>(work);
            work.skip_panels(kMaxPanels);
          }
          if constexpr (kMaxPanels > 1) {
            if (left > 0) {
              prefetch_unit<Id, 1>(work, hint, ahead);
              unit.template multiply<1>(work);
            }
          }
        }
      }
      for (int part = 0; part < parts; ++part) {
        float* const sums = running + part * part_floats;
        const int segment = part * rounds + round;
        if (d.has_outliers && segment < segments)
          add_segment_outliers<M, Id, Offsets, kMaxPanels>(d, segment, first_row, rows, sums);
        end_segment<typename M::V, kMaxPanels>(d, first_row, rows, sums, !d.accumulate && round + part == 0);
      }
    }
  }
}

// A multiply for each format, without and with offsets.
template <class M>
struct GroupedTable {
  void (*multiplies[kFirstLevelsId][2])(const Dot&) = {};

  constexpr GroupedTable() { fill<kFirstGroupedId>(); }

  template <FormatId Id>
  constexpr void fill() {
    multiplies[Id][false] = dot_units<M, Id, false>;
    if constexpr (!kTraits[Id].has_table) multiplies[Id][true] = dot_units<M, Id, true>;
    if constexpr (Id + 1 < kFirstLevelsId) fill<FormatId(Id + 1)>();
  }
};

template <class M>
IG_INLINE void dot_groups(const Dot& d) {
  static constexpr GroupedTable<M> kTable;
  kTable.multiplies[d.format->id][d.format->has_offsets](d);
}

}  // namespace
}  // namespace intelgemm
