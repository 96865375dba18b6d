// The int8 multiply of the vector families, for up to four streams. One inner loop serves every batch
// size: decode runs a single tile down whole panels, and a batch runs many over a block that stays in L1.
#pragma once

#include "kernels/int8/streams.h"
#include "kernels/int8/tile.h"

namespace intelgemm {
namespace {

// A tile prefetches four lines for every four that it reads. One that is narrower than its Dot still
// takes them from all the Dot's streams, since memory is slower with fewer.
struct Fetch {
  uintptr_t address;
  int64_t others[3];  // from the first of the four
  int64_t advance;
};

template <class M, int Rows, int Panels, Hint H, int QuadStep = kInt8QuadBytes>
void dot_tile(const Dot& d, const Fetch& fetch) {
  constexpr int kUnroll = Panels > 2 ? 1 : 4 / Panels;
  const int quads = d.quads;
  const int64_t panel_step = d.panel_step, x_stride = d.x_stride;
  const uint8_t *weights = d.weights, *x = d.x;
  const Fetch next = fetch;
  uintptr_t ahead = next.address;
  Tile<M, Rows, Panels> tile(d);
  for (const uint8_t* end = x + quads / kUnroll * kUnroll * kQuadInputs; x != end;) {
    unroll<kUnroll>([&](int quad) IG_LAMBDA {
      unroll<Panels>([&](int panel) IG_LAMBDA {
        const int line = quad * Panels + panel;
        prefetch<H>(ahead + uintptr_t(kUnroll == 1 || line == 0 ? line * panel_step : next.others[line - 1]));
      });
      tile.add(weights + quad * QuadStep, panel_step, x + quad * kQuadInputs, x_stride);
    });
    weights = opaque(weights + kUnroll * QuadStep);
    x = opaque(x + kUnroll * kQuadInputs);
    ahead = opaque(ahead + uintptr_t(next.advance));
  }
  if constexpr (kUnroll > 1) {
#pragma GCC unroll 1
    for (int left = quads % kUnroll; left > 0; --left, weights += QuadStep, x += kQuadInputs)
      tile.add(weights, panel_step, x, x_stride);
  }
  tile.store_sums();
}

// Unless it has `EveryHint`, all prefetches go to L2, which saves code.
template <class M, bool EveryHint>
struct TileTable {
  static constexpr int kHints = 5, kMaxRows = M::kLimits.tile_rows;
  void (*loops[kHints][kMaxRows][kBundlePanels])(const Dot&, const Fetch&) = {};  // by rows - 1, panels - 1

  template <int Index = 0>
  constexpr void fill() {
    constexpr int kHint = Index / kBundlePanels / kMaxRows, kRows = Index / kBundlePanels % kMaxRows + 1;
    if constexpr (kHint < kHints) {
      constexpr int kPanels = smaller(Index % kBundlePanels + 1, panels_in_registers(M::kLimits, kRows));
      loops[kHint][kRows - 1][Index % kBundlePanels] =
          dot_tile<M, kRows, kPanels, IG_HINT(EveryHint || kHint == 0 ? Hint(kHint) : Hint::l2)>;
      fill<Index + 1>();
    }
  }
  constexpr TileTable() { fill(); }
};

IG_INLINE Fetch fetch_for(const Dot& d, bool as_one) {
  const uintptr_t address = uintptr_t(d.weights) + uintptr_t(d.ahead);
  const int64_t step = d.panel_step;
  if (d.panels == 1 || as_one) return {address, {kLine, 2 * kLine, 3 * kLine}, 4 * kLine};
  if (d.panels == 2) return {address, {step, kLine, step + kLine}, 2 * kLine};
  return {address, {step, 2 * step, (d.panels - 1) * step}, kLine};
}

template <class M, bool EveryHint = true>
void dot(const Dot& whole) {
  static constexpr TileTable<M, EveryHint> kTiles;
  constexpr int kMaxRows = M::kLimits.tile_rows;
  if (const int done = dot_streams<M>(whole)) {
    if (done == whole.quads) return;
    Dot rest = whole;
    rest.weights += done * kInt8QuadBytes;
    rest.x += done * kQuadInputs;
    rest.quads -= done;
    rest.accumulate = true;
    rest.fold = 1;
    rest.hint = Hint::none;
    return dot<M, EveryHint>(rest);
  }
  const int hint = int(whole.hint);
  const bool as_one =
      whole.are_adjacent && whole.rows <= kMaxRows && panels_in_registers(M::kLimits, whole.rows) == 1;
  Fetch fetch = fetch_for(whole, as_one);
  if (whole.rows <= kMaxRows && whole.panels * whole.rows <= M::kLimits.tile_sums)
    return kTiles.loops[hint][whole.rows - 1][whole.panels - 1](whole, fetch);

  // Tiles of even height, so that no row count leaves a thin, slow last one.
  const int passes = (whole.rows + kMaxRows - 1) / kMaxRows;
  const int height = whole.rows / passes, taller = whole.rows % passes;
  // The tiles share the prefetching, so that memory stays busy through all of them.
  fetch.advance = (int(fetch.advance) + passes - 1) / passes;
  const auto fetch_end = fetch.address + whole.quads * (as_one ? whole.panels : 1) * kInt8QuadBytes;
  Dot d = whole;
  for (int pass = 0, row = 0; pass < passes; ++pass, row += d.rows) {
    d.rows = height + (pass < taller);
    d.x = whole.x + row * whole.x_stride;
    const int widest = panels_in_registers(M::kLimits, d.rows);
    for (int panel = 0, width; panel < whole.panels; panel += width) {
      width = smaller(widest, whole.panels - panel);
      d.weights = whole.weights + panel * whole.panel_step;
      d.sums = whole.sums + row * kSumsStride + panel * kPanelWidth;
      kTiles.loops[fetch.address < fetch_end ? hint : int(Hint::none)][d.rows - 1][width - 1](d, fetch);
      // A tile advances once for each four lines, or for each quad if it has three or four panels.
      fetch.address += uintptr_t(fetch.advance * (width > 2 ? whole.quads : whole.quads * width / 4));
    }
  }
}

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
    int rows;
  } progress{d, 0};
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
