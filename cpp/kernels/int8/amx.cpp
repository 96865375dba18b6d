// The int8 multiply on AMX's tiles.
#include "kernels/amx.h"

#include "kernels/int8/listed.h"
#include "kernels/multiplies.h"

namespace intelgemm {
namespace {

constexpr int kPassRows = 2 * kAmxRows;

// The operand that stays in L1 while the other streams by.
enum class Kept : uint8_t { rows, weights, both };

// What a pass over the weights does besides multiplying.
struct Pass {
  int lines;           // of each panel, that are prefetched with each tile of it
  uintptr_t fetched;   // the first of those lines
  int64_t fetch_step;  // from one panel's to the next
  int complete_rows;   // whose sums are complete once it has walked, if the Dot asks about that
  // The rows whose lists the vectors walk between its steps, counted from its own first.
  int first_walked;
  int walked;
};

// Height x Panels tiles of sums. Each multiply is issued as soon as its operands are asked for, so
// the next load runs beside it.
template <int Height, int Panels, Hint H, Kept K, bool SignedRows>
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
      if constexpr (panel == 0)
        load_tile<kXTile + row, K == Kept::weights>(x + row * kAmxRows * x_stride, x_stride);
      if constexpr (row == 0)
        load_tile<kWeights, K == Kept::rows>(weights + panel * panel_step, kInt8QuadBytes);
      multiply_tiles<tile.value, kXTile + row, kWeights, SignedRows>();
      if constexpr (row == Height - 1) {
#pragma GCC unroll 2
        for (int i = 0; i < pass.lines; ++i)
          prefetch<H>(fetched + uintptr_t(panel * pass.fetch_step + i * kLine));
      }
    });
  };
  // The panels are cut into parts, which take turns. Near its end, a part prefetches the next Dot's.
  const int64_t parts = K != Kept::rows || d.fold <= Panels ? 1 : d.fold / Panels;
  const int64_t length = ceil_div(steps, parts);
  ListWalker<Amx, Int8Quads<Zmm>, Panels> walker(d, d.weights, d.sums, pass.first_walked);
  const int rows_a_step = K == Kept::weights ? int(ceil_div(pass.walked, steps)) : 0;
  for (int64_t first = 0; first < length; ++first) {
    const bool is_near_end = parts > 1 && first * kTileBytes + d.ahead >= length * kTileBytes;
    int64_t ahead = d.ahead;
    if (is_near_end) ahead = d.following ? d.following + d.ahead - length * kTileBytes : 0;
    for (int64_t step = first; step < steps; step += length) multiply_step(step, ahead);
    if constexpr (K == Kept::weights)
      walker.take_rows(smaller(rows_a_step, pass.walked - int(first) * rows_a_step));
  }
  // Storing the sums waits for the multiplies, so the vector units finish the earlier rows first.
  if (d.rows_done && pass.complete_rows > 0) d.rows_done(d.context, pass.complete_rows);
  unroll<Height * Panels>([&](auto tile) IG_LAMBDA { store_tile<tile.value>(sums(tile), stride); });
}

// A `tall` pass is two tiles high.
template <Hint H, Kept K, bool SignedRows>
void dot_pass(const Dot& d, bool tall, int width, Pass pass) {
  if constexpr (K != Kept::both) {
    if (tall)
      return specialize<1, 2>(width, [&](auto w) { dot_tiles<2, w.value, H, K, SignedRows>(d, pass); });
  }
  specialize<1, 2, 3, 4>(width, [&](auto w) { dot_tiles<1, w.value, H, K, SignedRows>(d, pass); });
}

void clear_rows(const Dot& d, int first_row) {
  for (int row = first_row; row < d.rows; ++row) {
    for (int panel = 0; panel < d.panels; ++panel)
      store(d.sums + row * d.sums_stride + panel * kPanelWidth, Zmm::Words{});
  }
}

// Each pass takes up to two tiles of rows, and does its share of the prefetching. Of several passes, each
// walks the lists of the one before, and the first walks those of the last, into the sums that it will load.
template <Kept K>
void multiply(const Dot& whole) {
  const int passes = int(ceil_div(whole.rows, kPassRows));
  const int last_row = (passes - 1) * kPassRows;
  const bool walks = K == Kept::weights && whole.has_outliers;
  const int tile_lines = int(ceil_div(kTileQuads * whole.ahead_quad_bytes, kLine));
  const int lines = int(ceil_div(tile_lines, passes));
  const int64_t fetch_step = whole.ahead_step ? whole.ahead_step : whole.panel_step;
  if (walks && !whole.accumulate) clear_rows(whole, last_row);
  Dot d = whole;
  for (int pass = 0; pass < passes; ++pass) {
    const int row = pass * kPassRows;
    const bool tall = whole.rows - row > kAmxRows;
    const int walked = pass > 0 ? kPassRows : whole.rows - last_row;
    d.accumulate = whole.accumulate || (walks && row == last_row);
    d.x = whole.x + row * whole.x_stride;
    d.ahead = whole.ahead + pass * lines * ceil_div(whole.quads, kTileQuads) * kLine;
    for (int panel = 0, width; panel < whole.panels; panel += width) {
      width = smaller(whole.panels - panel, tall ? 2 : 4);
      d.weights = whole.weights + panel * whole.panel_step;
      d.sums = whole.sums + row * d.sums_stride + panel * kPanelWidth;
      specialize(pass * lines < tile_lines ? d.hint : Hint::none, [&](auto hint) {
        dot_pass<hint.value, K, true>(d, tall, width,
                                      {.lines = lines,
                                       .fetched = uintptr_t(whole.weights) + uintptr_t(panel * fetch_step),
                                       .fetch_step = fetch_step,
                                       .complete_rows = panel + width == whole.panels ? row : 0,
                                       .first_walked = pass > 0 ? -kPassRows : last_row,
                                       .walked = walks ? walked : 0});
      });
    }
  }
}

// Attention's operands are small, and take one tile of rows.
template <bool SignedRows>
void multiply_for_attention(const Dot& d) {
  Pass pass{};
  pass.lines = kTileQuads;
  pass.fetched = uintptr_t(d.weights);
  pass.fetch_step = d.panel_step;
  if (d.hint == Hint::none) return dot_pass<Hint::none, Kept::both, SignedRows>(d, false, d.panels, pass);
  dot_pass<Hint::l2, Kept::both, SignedRows>(d, false, d.panels, pass);
}

}  // namespace

void amx_int8(const Dot& d) {
  if (d.has_outliers && d.are_rows_new) prefetch_lists(d);
  if (d.rows > kPassRows) return multiply<Kept::weights>(d);
  dot_with_lists<Amx, multiply<Kept::rows>>(d);
}
void amx_scores(const Dot& d) { multiply_for_attention<true>(d); }
void amx_values(const Dot& d) { multiply_for_attention<false>(d); }

}  // namespace intelgemm
