// The outliers of rows that multiply weights with groups.
//
// A row's outliers have a float32 sum of their own, which starts from zero and takes them in order. An
// entry's note is the sum of its values.
#pragma once

#include "kernels/codes.h"
#include "kernels/groups/encode.h"
#include "kernels/groups/factors.h"
#include "kernels/lists.h"

namespace intelgemm {
namespace {

// Adds one segment's outliers to the running sums of the rows from `first_row` on. `running_of(row, panel)`
// gives a line of running sums.
template <class M, FormatId Id, bool Offsets, int Panels, class RunningOf>
void add_outliers(const Dot& d, int segment, int first_panel, int first_row, int rows, RunningOf running_of) {
  using V = typename M::V;
  using Words = typename V::Words;
  using Floats = typename V::Floats;
  constexpr int kParts = kPanelWidth / V::kLanes, kSegmentQuads = kSegmentUnits * kUnitQuads;
  constexpr unsigned kUnitBytes = kTraits[Id].bits * kLine, kGroupQuads = kUnitQuads / groups_in_unit(Id);
  const int64_t panel_step = d.panel_step;
  const unsigned shift = unsigned(d.format->header_shift), header_bytes = unsigned(d.format->header_bytes);
  const int origin = d.first_quad;
  const int first = origin + segment * kSegmentQuads;
  const int end = smaller(first + kSegmentQuads, origin + d.quads);
  const uint8_t* const weights = d.weights + first_panel * panel_step;
  const uint8_t* const lists = d.x - origin * kQuadInputs + d.x_lines * kUnitsEncodedSize * kLine;
  for (int row = 0; row < rows; ++row) {
    const ListPart part(lists + (first_row + row) * d.x_stride, d.x_lines, first, end);
    if (part.is_empty()) continue;
    Floats totals[Panels * kParts] = {};
    for (const Listed& entry : part) {
      const unsigned unit = unsigned(entry.quad - origin) / kUnitQuads;
      const unsigned quad = entry.quad % kUnitQuads;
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

}  // namespace
}  // namespace intelgemm
