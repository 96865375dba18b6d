// The multiply of weights with groups, for any batch and any number of streams.
//
// A running sum lasts for one segment. It holds an integer, which is then added exactly to a double. So the
// segments may be taken in any order, by any thread, and the bits stay the same.
//
// `Unit` multiplies one unit of up to kMaxPanels panels, as the one in unit.h does.
#pragma once

#include "kernels/groups/unit.h"

namespace intelgemm {
namespace {

// Adds one segment's outliers to the running sums of weights with groups.
//
// A row's outliers have a float32 sum of their own, which starts from zero and takes them in order. An
// entry's note is the sum of its values.
// For the rows from `first_row` on. `running_of(row, panel)` gives a line of running sums.
template <class M, FormatId Id, bool Offsets, int Panels, class RunningOf>
void add_outliers(const Dot& d, int segment, int first_panel, int first_row, int rows, RunningOf running_of) {
  using V = typename M::V;
  using Words = typename V::Words;
  using Floats = typename V::Floats;
  constexpr int kParts = kPanelWidth / V::kLanes, kSegmentQuads = kSegmentUnits * kUnitQuads;
  constexpr unsigned kUnitBytes = kTraits[Id].bits * kLine, kGroupQuads = kUnitQuads / groups_in_unit(Id);
  const int64_t panel_step = d.panel_step;
  const unsigned shift = unsigned(d.format->header_shift), header_bytes = unsigned(d.format->header_bytes);
  const int origin = d.first_quad, first = origin + segment * kSegmentQuads;
  const int end = smaller(first + kSegmentQuads, origin + d.quads);
  const uint8_t* const weights = d.weights + first_panel * panel_step;
  const uint8_t* const lists = d.x - origin * kQuadInputs + d.x_lines * kUnitsEncodedSize * kLine;
  for (int row = 0; row < rows; ++row) {
    const ListPart part(lists + (first_row + row) * d.x_stride, d.x_lines, first, end);
    if (part.is_empty()) continue;
    Floats totals[Panels * kParts] = {};
    for (const Listed& entry : part) {
      const unsigned unit = unsigned(entry.quad - origin) / kUnitQuads, quad = entry.quad % kUnitQuads;
      const uint8_t* const header = weights + (unit >> shift) * (header_bytes + (kUnitBytes << shift));
      const uint8_t* const codes = weights + unit * kUnitBytes + ((unit >> shift) + 1) * header_bytes;
      const int32_t start = -kTraits[Id].centre * entry.note;
      unroll<Panels * kParts>([&](int i) IG_LAMBDA {
        const int panel = i / kParts, lane = i % kParts * V::kLanes;
        Factors<V, Offsets> factors;
        factors.read(header + panel * panel_step + 2 * lane, int(quad / kGroupQuads));
        const Words sum = M::accumulate(Words{} + uint32_t(start),
                                        codes_of<V, Id>(codes + panel * panel_step + 4 * lane, quad),
                                        Words{} + entry.values);
        totals[i] = factors.added(sum, float(start), totals[i]);
      });
    }
    unroll<Panels * kParts>([&](int i) IG_LAMBDA {
      float* const running = running_of(row, first_panel + i / kParts) + i % kParts * V::kLanes;
      store(running,
            V::add_exact_product(totals[i], Floats{} + float(1 << kHighShift), load<Floats>(running)));
    });
  }
}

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

template <class M, class Unit, FormatId Id, bool Offsets>
void dot_units(const Dot& d) {
  constexpr int kUnitBytes = kTraits[Id].bits * kLine, kWide = Unit::kMaxPanels;
  const int shift = d.format->header_shift, header_bytes = d.format->header_bytes, panels = d.panels;
  const int units = int(ceil_div(d.quads, kUnitQuads)), segments = int(ceil_div(units, kSegmentUnits));
  const int64_t segment_bytes = kSegmentUnits * kUnitBytes + (kSegmentUnits >> shift) * header_bytes;
  // Each panel is cut into parts of whole segments, which are read side by side.
  const int rounds = d.fold > panels ? int(ceil_div(segments, d.fold / panels)) : segments;
  const int parts = int(ceil_div(segments, rounds)), tallest = kRunningLines / (parts * panels) / 16 * 16;
  const uint8_t* const first_x =
      d.x - d.first_quad * kQuadInputs + d.first_quad / kUnitQuads * int64_t(sizeof(EncodedUnit));
  const int64_t panel_step = d.panel_step;
  alignas(kLine) float running[kRunningLines * kPanelWidth];
  __builtin_memset(running, 0, size_t(smaller(tallest, d.rows) * parts * panels) * kLine);
  Unit unit;

  for (int first_row = 0; first_row < d.rows; first_row += tallest) {
    const int rows = smaller(tallest, d.rows - first_row), part_floats = rows * panels * kPanelWidth;
    const Hint hint = first_row == 0 ? d.hint : Hint::none;
    for (int round = 0; round < rounds; ++round) {
      for (int step = round * kSegmentUnits; step < smaller((round + 1) * kSegmentUnits, units); ++step) {
        const int64_t header = (step >> shift) * int64_t(header_bytes + (kUnitBytes << shift));
        const int64_t codes = step * int64_t(kUnitBytes) + ((step >> shift) + 1) * header_bytes;
        // Near its end, a part prefetches the start of the same part of the next Dot.
        const bool turns = parts > 1 && codes + d.ahead >= rounds * segment_bytes;
        const int64_t following = d.following ? d.following + d.ahead - rounds * segment_bytes : 0;
        const int64_t ahead = turns ? following : d.ahead;
        for (int part = 0, index = step; index < units && part < parts;
             ++part, index += rounds * kSegmentUnits) {
          const uint8_t* const start = d.weights + part * rounds * segment_bytes;
          const uint8_t* const x = first_x + first_row * d.x_stride + index * int64_t(sizeof(EncodedUnit));
          float* const sums = running + part * part_floats;
          UnitWork work{start + header, start + codes, panel_step, x, d.x_stride, rows, sums};
          auto take = [&](auto width) IG_LAMBDA {
            specialize<Hint::l1, Hint::l2, Hint::both>(
                hint == Hint::nta ? Hint::l1 : hint, [&](auto h) IG_LAMBDA {
                  unroll<width.value*(kTraits[Id].bits + 1)>([&](int i) IG_LAMBDA {
                    prefetch<h.value>(uintptr_t(work.codes) +
                                      uintptr_t(ahead + i % width * panel_step + i / width * kLine));
                  });
                });
            unit.template multiply<width.value>(work);
            work.header += width * panel_step;
            work.codes += width * panel_step;
            work.running += width * rows * kPanelWidth;
          };
          int left = panels;
          for (; left >= kWide; left -= kWide) take(Constant<kWide>{});
          if constexpr (kWide > 1) {
            if (left > 0) take(Constant<1>{});
          }
        }
      }
      for (int part = 0; part < parts; ++part) {
        float* const own = running + part * part_floats;
        auto running_of = [=](int row, int panel) IG_LAMBDA {
          const int first = panel / kWide * kWide;
          return own + (first * rows + row * smaller(kWide, panels - first) + panel - first) * kPanelWidth;
        };
        const int segment = part * rounds + round;
        for (int panel = 0, width; d.has_outliers && segment < segments && panel < panels; panel += width) {
          specialize<1, kBundlePanels>(
              width = panels - panel < kBundlePanels ? 1 : kBundlePanels, [&](auto w) {
                add_outliers<M, Id, Offsets, w.value>(d, segment, panel, first_row, rows, running_of);
              });
        }
        end_segment<typename M::V, kWide>(d, first_row, rows, own, !d.accumulate && round + part == 0);
      }
    }
  }
}

template <class M, template <FormatId, bool> class Unit, FormatId Id>
void dot_groups(const Dot& d) {
  if constexpr (!kTraits[Id].has_table)
    if (d.format->has_offsets) return dot_units<M, Unit<Id, true>, Id, true>(d);
  dot_units<M, Unit<Id, false>, Id, false>(d);
}

}  // namespace
}  // namespace intelgemm
