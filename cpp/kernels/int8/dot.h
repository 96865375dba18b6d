// The int8 multiply of the vector families, for up to four streams. One inner loop serves every batch
// size: decode runs a single tile down whole panels, and a batch runs many over a block that stays in L1.
#pragma once

#include <utility>

#include "kernels/int8/streams.h"
#include "kernels/int8/tile.h"

namespace intelgemm {
namespace {

// A tile prefetches four lines for every four that it reads. One that is narrower than its Dot still
// takes them from all the Dot's streams, since memory is slower with fewer.
struct Fetch {
  uintptr_t address;
  int64_t others[3];  // from the first of the four
  int64_t advance;    // from one four to the next
};

// One tile, down all the quads of a Dot.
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
        prefetch<H>(ahead +
                    uintptr_t(kUnroll == 1 || line == 0 ? line * next.others[0] : next.others[line - 1]));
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

using TileLoop = void (*)(const Dot&, const Fetch&);

// A loop for each hint and each size of tile. Unless it has `EveryHint`, all prefetches go to L2, which saves
// code.
template <class M, bool EveryHint>
class TileTable {
 public:
  constexpr TileTable() { fill(std::make_integer_sequence<int, kHints * kMaxRows * kBundlePanels>{}); }

  IG_INLINE TileLoop loop(Hint hint, int rows, int panels) const {
    return loops_[int(hint)][rows - 1][panels - 1];
  }

 private:
  static constexpr int kHints = sizeof kHintNames / sizeof kHintNames[0];
  static constexpr int kMaxRows = M::kLimits.tile_rows;

  template <int... Indices>
  constexpr void fill(std::integer_sequence<int, Indices...>) {
    (set<Hint(Indices / kBundlePanels / kMaxRows), Indices / kBundlePanels % kMaxRows + 1,
         Indices % kBundlePanels + 1>(),
     ...);
  }

  template <Hint H, int Rows, int Panels>
  constexpr void set() {
    constexpr int kPanels = smaller(Panels, panels_in_registers(M::kLimits, Rows));
    constexpr Hint kHint = IG_HINT(EveryHint || H == Hint::none ? H : Hint::l2);
    loops_[int(H)][Rows - 1][Panels - 1] = dot_tile<M, Rows, kPanels, kHint>;
  }

  TileLoop loops_[kHints][kMaxRows][kBundlePanels] = {};
};

template <class M, bool EveryHint>
constexpr TileTable<M, EveryHint> kTileTable;

// With `as_one`, the Dot's panels are prefetched as one stream.
IG_INLINE Fetch fetch_for(const Dot& d, bool as_one) {
  const uintptr_t address = uintptr_t(d.weights) + uintptr_t(d.ahead);
  const int64_t step = d.ahead_step ? d.ahead_step : d.panel_step;
  const int quad = d.ahead_quad_bytes;
  if (d.panels == 1 || as_one)
    return {.address = address, .others = {kLine, 2 * kLine, 3 * kLine}, .advance = 4 * quad};
  if (d.panels == 2) return {.address = address, .others = {step, kLine, step + kLine}, .advance = 2 * quad};
  return {.address = address, .others = {step, 2 * step, (d.panels - 1) * step}, .advance = quad};
}

// What is left of a Dot after its first quads.
IG_INLINE Dot rest_after(const Dot& whole, int quads) {
  Dot rest = whole;
  rest.weights += quads * kInt8QuadBytes;
  rest.x += quads * kQuadInputs;
  rest.quads -= quads;
  rest.accumulate = true;
  rest.fold = 1;
  rest.hint = Hint::none;
  return rest;
}

// Cuts a Dot into tiles of even height, so that no row count leaves a thin, slow last one.
template <class M, bool EveryHint>
IG_INLINE void dot_in_tiles(const Dot& whole, Fetch& fetch, bool as_one) {
  constexpr int kMaxRows = M::kLimits.tile_rows;
  const int passes = (whole.rows + kMaxRows - 1) / kMaxRows;
  const int height = whole.rows / passes;
  const int taller_passes = whole.rows % passes;
  // The tiles share the prefetching, so that memory stays busy through all of them.
  fetch.advance = (int(fetch.advance) + passes - 1) / passes;
  const auto fetch_end = fetch.address + whole.quads * (as_one ? whole.panels : 1) * whole.ahead_quad_bytes;
  Dot d = whole;
  for (int pass = 0, row = 0; pass < passes; ++pass, row += d.rows) {
    d.rows = height + (pass < taller_passes);
    d.x = whole.x + row * whole.x_stride;
    const int widest = panels_in_registers(M::kLimits, d.rows);
    for (int panel = 0; panel < whole.panels; panel += widest) {
      const int width = smaller(widest, whole.panels - panel);
      d.weights = whole.weights + panel * whole.panel_step;
      d.sums = whole.sums + row * kSumsStride + panel * kPanelWidth;
      const Hint hint = fetch.address < fetch_end ? whole.hint : Hint::none;
      kTileTable<M, EveryHint>.loop(hint, d.rows, width)(d, fetch);
      // A tile advances once for each four lines, or for each quad if it has three or four panels.
      fetch.address += uintptr_t(fetch.advance * (width > 2 ? whole.quads : whole.quads * width / 4));
    }
  }
}

// Multiplies the dense rows, without their lists.
template <class M, bool EveryHint = true>
void dot(const Dot& whole) {
  const int streamed_quads = dot_streams<M>(whole);
  if (streamed_quads != 0) {
    if (streamed_quads != whole.quads) dot<M, EveryHint>(rest_after(whole, streamed_quads));
    return;
  }
  const bool is_one_pass = whole.rows <= M::kLimits.tile_rows;
  const bool as_one = whole.are_adjacent && is_one_pass && panels_in_registers(M::kLimits, whole.rows) == 1;
  Fetch fetch = fetch_for(whole, as_one);
  if (is_one_pass && whole.panels * whole.rows <= M::kLimits.tile_sums) {
    kTileTable<M, EveryHint>.loop(whole.hint, whole.rows, whole.panels)(whole, fetch);
  } else {
    dot_in_tiles<M, EveryHint>(whole, fetch, as_one);
  }
}

// Attention's second product, which has signed weights and unsigned rows.
template <class M>
IG_INLINE void dot_values(const Dot& d) {
  dot<UnsignedRows<M>, false>(d);
}

}  // namespace
}  // namespace intelgemm
