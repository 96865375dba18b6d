// The int8 multiply on AMX's tiles.
#include "kernels/amx.h"

#include "kernels/int8/listed.h"
#include "kernels/multiplies.h"

namespace intelgemm {
namespace {

// What a pass over the weights does besides multiplying.
struct Pass {
  int lines;           // of each panel, that are prefetched with each tile of it
  uintptr_t fetched;   // the first of those lines
  int64_t fetch_step;  // from one panel's to the next
  int first_row;       // the sums of the rows before it are complete, if the Dot asks about that
};

// Height x Panels tiles of sums. Each multiply is issued as soon as its operands are asked for, so
// the next load runs beside it. Weights that several passes use are `Kept` in L1, and the rows stream by.
template <int Height, int Panels, Hint H, bool Kept, bool SignedRows>
void dot_tiles(const Dot& d, Pass pass) {
  constexpr int64_t kTileBytes = kTileQuads * kInt8QuadBytes;
  const int64_t stride = d.sums_stride * int64_t(sizeof(int32_t));
  auto sums = [&](int tile) {
    return d.sums + tile / Panels * kAmxRows * d.sums_stride + tile % Panels * kPanelWidth;
  };
  unroll<Height * Panels>([&](auto tile) IG_LAMBDA {
    if (d.accumulate) return load_tile<tile.value, true>(sums(tile), stride);
    zero_tile<tile.value>();
  });
  // In locals, or each "memory" clobber would load them again.
  const uint8_t *const first_weights = d.weights, *const first_x = d.x;
  const int64_t x_stride = d.x_stride, panel_step = d.panel_step, steps = ceil_div(d.quads, kTileQuads);
  auto multiply_step = [&](int64_t step, int64_t ahead) IG_LAMBDA {
    const uint8_t *const weights = first_weights + step * kTileBytes, *const x = first_x + step * kLine;
    const uintptr_t fetched = pass.fetched + uintptr_t(ahead + step * pass.lines * kLine);
    unroll<Height * Panels>([&](auto tile) IG_LAMBDA {
      constexpr int row = tile.value / Panels, panel = tile.value % Panels;
      constexpr int kWeights = kWeightTile + panel % 2;
      if constexpr (panel == 0) load_tile<kXTile + row, Kept>(x + row * kAmxRows * x_stride, x_stride);
      if constexpr (row == 0) load_tile<kWeights, !Kept>(weights + panel * panel_step, kInt8QuadBytes);
      multiply_tiles<tile.value, kXTile + row, kWeights, SignedRows>();
      if constexpr (row == Height - 1) {
        for (int i = 0; i < pass.lines; ++i)
          prefetch<H>(fetched + uintptr_t(panel * pass.fetch_step + i * kLine));
      }
    });
  };
  // The panels are cut into parts, which take turns. Near its end, a part prefetches the next Dot's.
  const int64_t parts = Kept || d.fold <= Panels ? 1 : d.fold / Panels;
  const int64_t length = ceil_div(steps, parts);
  for (int64_t first = 0; first < length; ++first) {
    const bool is_near_end = parts > 1 && first * kTileBytes + d.ahead >= length * kTileBytes;
    int64_t ahead = d.ahead;
    if (is_near_end) ahead = d.following ? d.following + d.ahead - length * kTileBytes : 0;
    for (int64_t step = first; step < steps; step += length) multiply_step(step, ahead);
  }
  // Storing the sums waits for the multiplies, so the vector units finish the earlier rows first.
  if (d.rows_done && pass.first_row > 0) d.rows_done(d.context, pass.first_row);
  unroll<Height * Panels>([&](auto tile) IG_LAMBDA { store_tile<tile.value>(sums(tile), stride); });
}

// A `tall` pass is two tiles high.
template <Hint H, bool Kept, bool SignedRows>
void dot_pass(const Dot& d, bool tall, int width, Pass pass) {
  if (tall)
    return specialize<1, 2>(width, [&](auto w) { dot_tiles<2, w.value, H, Kept, SignedRows>(d, pass); });
  specialize<1, 2, 3, 4>(width, [&](auto w) { dot_tiles<1, w.value, H, Kept, SignedRows>(d, pass); });
}

// Each pass takes up to two tiles of rows, and does its share of the prefetching.
template <bool SignedRows>
void multiply(const Dot& whole) {
  const int passes = int(ceil_div(whole.rows, 2 * kAmxRows));
  const int tile_lines = int(ceil_div(kTileQuads * whole.ahead_quad_bytes, kLine));
  const int lines = int(ceil_div(tile_lines, passes));
  const int64_t fetch_step = whole.ahead_step ? whole.ahead_step : whole.panel_step;
  Dot d = whole;
  for (int pass = 0; pass < passes; ++pass) {
    const int row = pass * 2 * kAmxRows;
    const bool tall = whole.rows - row > kAmxRows;
    d.x = whole.x + row * whole.x_stride;
    d.ahead = whole.ahead + pass * lines * ceil_div(whole.quads, kTileQuads) * kLine;
    for (int panel = 0, width; panel < whole.panels; panel += width) {
      width = smaller(whole.panels - panel, tall ? 2 : 4);
      d.weights = whole.weights + panel * whole.panel_step;
      d.sums = whole.sums + row * d.sums_stride + panel * kPanelWidth;
      specialize(pass * lines < tile_lines ? d.hint : Hint::none, [&](auto hint) {
        const auto run =
            passes > 1 ? dot_pass<hint.value, true, SignedRows> : dot_pass<hint.value, false, SignedRows>;
        run(d, tall, width,
            {.lines = lines,
             .fetched = uintptr_t(whole.weights) + uintptr_t(panel * fetch_step),
             .fetch_step = fetch_step,
             .first_row = row});
      });
    }
  }
}

}  // namespace

void amx_int8(const Dot& d) { dot_with_lists<Amx, multiply<true>>(d); }
void amx_values(const Dot& d) { multiply<false>(d); }

}  // namespace intelgemm
