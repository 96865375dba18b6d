// Completes an int8 multiply with the quads in its rows' lists.
#pragma once

#include "formats/int8.h"
#include "kernels/lists.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// Reads a panel's bytes as they lie. `at` is where a vector starts within a quad.
template <class V, int QuadStep = kInt8QuadBytes>
struct Int8Quads {
  static IG_INLINE typename V::Words read(const uint8_t* panel, unsigned quad, int at) {
    return load<typename V::Words>(panel + quad * QuadStep + at);
  }
};

// Adds the products of the rows' listed quads to the sums of an int8 multiply.
template <class M, class Quads, int Panels>
void add_listed(const Dot& d, int first_panel, int first_row, int end_row) {
  using Words = typename M::V::Words;
  constexpr int kParts = kInt8QuadBytes / M::V::kBytes, kShift = M::kSpills ? 0 : kHighShift;
  const int64_t panel_step = d.panel_step, x_stride = d.x_stride, sums_stride = d.sums_stride;
  const int lines = d.x_lines, first_quad = d.first_quad, end_quad = first_quad + d.quads;
  const uint8_t* const weights = d.weights + first_panel * panel_step;
  const uint8_t* const lists = d.x - first_quad * kQuadInputs + lines * kLine;
  int32_t* sums = d.sums + first_panel * kPanelWidth * d.rows + first_row * sums_stride;
  for (int row = first_row; row < end_row; ++row, sums += sums_stride) {
    const ListPart part(lists + row * x_stride, lines, first_quad, end_quad);
    if (part.is_empty()) continue;
    Words totals[Panels * kParts] = {};
    for (const Listed& entry : part) {
      const Words x = Words{} + entry.values;
      const auto index = unsigned(entry.quad - first_quad);
      unroll<Panels * kParts>([&](int i) IG_LAMBDA {
        const Words quad = Quads::read(weights + i / kParts * panel_step, index, i % kParts * M::V::kBytes);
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

template <class M, class Quads = Int8Quads<typename M::V>>
void add_listed(const Dot& d, int first_row, int end_row) {
  for (int first = 0; first < d.panels; first += kBundlePanels) {
    specialize<1, 2, 3, 4>(smaller(d.panels - first, kBundlePanels), [&](auto panels) {
      add_listed<M, Quads, panels.value>(d, first, first_row, end_row);
    });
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
