// Completes an int8 multiply with the quads in its rows' lists.
#pragma once

#include "formats/int8.h"
#include "kernels/lists.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// Adds the products of the rows' listed quads to the sums of an int8 multiply.
template <class M, int Panels, int QuadStep = kInt8QuadBytes>
void add_listed(const Dot& d, int first_panel, int first_row, int end_row) {
  using Words = typename M::V::Words;
  constexpr int kParts = kInt8QuadBytes / M::V::kBytes, kShift = M::kSpills ? 0 : kHighShift;
  const int64_t panel_step = d.panel_step, x_stride = d.x_stride;
  const int lines = d.x_lines, first_quad = d.first_quad, end_quad = first_quad + d.quads;
  const uint8_t* const weights = d.weights + first_panel * panel_step;
  const uint8_t* const lists = d.x - first_quad * kQuadInputs + lines * kLine;
  int32_t* sums = d.sums + first_panel * kPanelWidth * d.rows + first_row * kSumsStride;
  for (int row = first_row; row < end_row; ++row, sums += kSumsStride) {
    const ListPart part(lists + row * x_stride, lines, first_quad, end_quad);
    if (part.is_empty()) continue;
    Words totals[Panels * kParts] = {};
    for (const Listed& entry : part) {
      const Words x = Words{} + entry.values;
      const uint8_t* line = weights + (entry.quad - first_quad) * QuadStep;
      unroll<Panels * kParts>([&](int i) IG_LAMBDA {
        const Words quad = load<Words>(line + i / kParts * panel_step + i % kParts * M::V::kBytes);
        if constexpr (M::kSpills) {
          totals[i] = M::accumulate(totals[i], quad, x, entry.note);
        } else {
          totals[i] = M::accumulate(totals[i], quad, x);
        }
      });
    }
    unroll<Panels * kParts>([&](int i) IG_LAMBDA {
      store(sums + i * M::V::kLanes, load<Words>(sums + i * M::V::kLanes) + (totals[i] << kShift));
    });
  }
}

template <class M>
void add_listed(const Dot& d, int first_row, int end_row) {
  for (int first = 0; first < d.panels; first += kBundlePanels) {
    specialize<1, 2, 3, 4>(smaller(d.panels - first, kBundlePanels),
                           [&](auto panels) { add_listed<M, panels.value>(d, first, first_row, end_row); });
  }
}

// A whole multiply. Where `Dense` reports complete rows early, their lists are added beside its further work.
template <class M, void (*Dense)(const Dot&)>
void dot_with_lists(const Dot& d) {
  if (!M::kSpills && !d.has_outliers) return Dense(d);
  struct Progress {
    const Dot& whole;
    int rows;  // whose lists have been added
  };
  Progress progress{.whole = d, .rows = 0};
  Dot dense = d;
  dense.context = &progress;
  dense.rows_done = [](void* context, int rows) {
    Progress& done = *static_cast<Progress*>(context);
    add_listed<M>(done.whole, done.rows, rows);
    done.rows = rows;
    if (done.whole.rows_done) done.whole.rows_done(done.whole.context, rows);
  };
  Dense(dense);
  add_listed<M>(d, progress.rows, d.rows);
}

}  // namespace
}  // namespace intelgemm
