// The int8 multiply of the vector families, for up to four streams. One inner loop serves every batch
// size: decode runs a single tile down whole panels, and a batch runs many over a block that stays in L1.
#pragma once

#include "kernels/int8/streams.h"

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
    unroll<kUnroll>([&](auto quad) INTELGEMM_LAMBDA {
      unroll<Panels>([&](auto panel) INTELGEMM_LAMBDA {
        constexpr int line = quad.value * Panels + panel.value;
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
          dot_tile<M, kRows, kPanels, INTELGEMM_HINT(EveryHint || kHint == 0 ? Hint(kHint) : Hint::l2)>;
      fill<Index + 1>();
    }
  }
  constexpr TileTable() { fill(); }
};

INTELGEMM_INLINE Fetch fetch_for(const Dot& d, bool as_one) {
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
  const uintptr_t fetch_end =
      fetch.address + uintptr_t(whole.quads * (as_one ? whole.panels : 1)) * kInt8QuadBytes;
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

}  // namespace
}  // namespace intelgemm
