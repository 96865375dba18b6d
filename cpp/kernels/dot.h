// The register-tiled multiply of the vector families. One inner loop serves every batch size:
// decode runs a single tile down whole panels, and a batch runs many over a block that stays in L1.
//
// A family describes its multiply with a struct M:
//   V                          its vectors
//   kEncodedSize, encode       how it wants the activations
//   kMaxRows, panels(rows)     the tiles that fit its registers
//   accumulate                 sums += weights . one quad of a row, which is in every lane
#pragma once

#include "kernels/streams.h"

namespace intelgemm {
namespace {

constexpr int kMaxFoldedRows = 4;

// The stored weights are 128 too large, so the sums are by 128 * sum(x). `take` gets each vector on the way.
template <class V, class Take>
INTELGEMM_INLINE int32_t shift_correction(const int8_t* q, int count, Take&& take) {
  typename V::Words shifted_sum = {};
  for (int at = 0; at < count; at += V::kBytes) {
    const auto values = load<typename V::Words>(q + at);
    take(at, values);
    shifted_sum += V::sum_bytes(values ^ 0x80808080u);
  }
  return -128 * (int32_t(sum_of_lanes(shifted_sum)) - 128 * count);
}

// For multiplies that take the activations as they are.
template <class Vec>
struct Verbatim {
  using V = Vec;
  static constexpr int kEncodedSize = 1, kStreamedRows = 0;
  static int32_t encode(const int8_t* q, int first, int count, uint8_t* row, int) {
    return shift_correction<V>(
        q, count, [&](int at, auto values) INTELGEMM_LAMBDA { store(row + first + at, values); });
  }
};

// A tile prefetches four lines for every four that it reads. One that is narrower than its Dot still
// takes them from all the Dot's streams, since memory is slower with fewer.
struct Fetch {
  uintptr_t address;
  int64_t others[3];  // from the first of the four
  int64_t advance;
};

// With Fold > 1, Panels is 1 and that panel's Fold parts are read side by side.
template <class M, int Rows, int Panels, int Fold, Hint H, int QuadStep = kLine>
void dot_tile(const Dot& d, const Fetch& fetch) {
  using Words = typename M::V::Words;
  constexpr int kParts = kLine / M::V::kBytes;
  constexpr int kSets = Fold > 1 ? smaller(Fold, M::panels(Rows)) : Panels;
  const int quads = d.quads / Fold;
  const int64_t stream_step = Fold > 1 ? int64_t(quads) * kLine : d.panel_step;
  const int64_t x_stride = d.x_stride, x_step = int64_t(quads) * kQuad;
  int32_t* const sums = d.sums;

  Words totals[Rows][kSets][kParts];
  auto each_total = [&](auto&& body) INTELGEMM_LAMBDA {
    unroll<Rows * kSets * kParts>([&](auto i) INTELGEMM_LAMBDA {
      constexpr int row = i.value / (kSets * kParts), set = i.value / kParts % kSets, part = i.value % kParts;
      body(totals[row][set][part], totals[row][0][part], set < Panels,
           sums + row * kSumsStride + set * kPanelWidth + part * M::V::kLanes);
    });
  };
  each_total([](Words& total, Words&, bool, int32_t*) INTELGEMM_LAMBDA { total = Words{}; });
  if (d.accumulate) {
    each_total([](Words& total, Words&, bool is_panel, int32_t* at) INTELGEMM_LAMBDA {
      if (is_panel) total = load<Words>(at);
    });
  }

  const uint8_t *weights = d.weights, *x = d.x;
  auto multiply_quad = [&](int offset) INTELGEMM_LAMBDA {
    const uint8_t* part_of_x = x;
    unroll<Fold>([&](auto fold) INTELGEMM_LAMBDA {
      Words lines[Panels][kParts];
      unroll<Panels * kParts>([&](auto i) INTELGEMM_LAMBDA {
        constexpr int panel = i.value / kParts, part = i.value % kParts;
        lines[panel][part] =
            load<Words>(weights + (fold + panel) * stream_step + offset * QuadStep + part * M::V::kBytes);
      });
      unroll<Rows>([&](auto row) INTELGEMM_LAMBDA {
        const Words quad = Words{} + load<uint32_t>(part_of_x + row * x_stride + offset * kQuad);
        unroll<Panels * kParts>([&](auto i) INTELGEMM_LAMBDA {
          constexpr int panel = i.value / kParts, part = i.value % kParts;
          auto& total = totals[row][(fold + panel) % kSets][part];
          total = M::accumulate(total, lines[panel][part], quad);
        });
      });
      if constexpr (Fold > 1) part_of_x = opaque(part_of_x + x_step);
    });
  };
  constexpr int kStreams = Panels * Fold, kUnroll = kStreams > 2 ? 1 : 4 / kStreams;
  const Fetch next = fetch;
  uintptr_t ahead = next.address;
  for (const uint8_t* end = x + quads / kUnroll * kUnroll * kQuad; x != end;) {
    unroll<kUnroll>([&](auto offset) INTELGEMM_LAMBDA {
      unroll<kStreams>([&](auto stream) INTELGEMM_LAMBDA {
        constexpr int line = offset.value * kStreams + stream.value;
        prefetch<H>(ahead +
                    uintptr_t(kUnroll == 1 || line == 0 ? line * stream_step : next.others[line - 1]));
      });
      multiply_quad(offset);
    });
    weights = opaque(weights + kUnroll * QuadStep), x = opaque(x + kUnroll * kQuad),
    ahead = opaque(ahead + uintptr_t(next.advance));
  }
  if constexpr (kUnroll > 1) {
#pragma GCC unroll 1
    for (int left = quads % kUnroll; left > 0; --left, weights += QuadStep, x += kQuad) multiply_quad(0);
  }

  each_total([](Words& total, Words& first, bool is_panel, int32_t*) INTELGEMM_LAMBDA {
    if (!is_panel) first += total;
  });
  each_total([](Words& total, Words&, bool is_panel, int32_t* at) INTELGEMM_LAMBDA {
    if (is_panel) store(at, total);
  });
}

template <class M>
struct TileTable {
  using Tile = void (*)(const Dot&, const Fetch&);
  Tile plain[4][M::kMaxRows][kMaxPanels] = {};  // by hint, rows - 1, panels - 1
  Tile folded[4][kMaxFoldedRows][2] = {};       // by hint, rows - 1, fold == 4

  template <int Index = 0>
  constexpr void fill() {
    constexpr int kHint = Index / M::kMaxRows, kRows = Index % M::kMaxRows + 1;
    if constexpr (kHint < 4) {
      constexpr Hint H = Hint(kHint);
      Tile* tiles = plain[kHint][kRows - 1];
      tiles[0] = dot_tile<M, kRows, 1, 1, H>;
      tiles[1] = dot_tile<M, kRows, smaller(2, M::panels(kRows)), 1, H>;
      tiles[2] = dot_tile<M, kRows, smaller(3, M::panels(kRows)), 1, H>;
      tiles[3] = dot_tile<M, kRows, smaller(4, M::panels(kRows)), 1, H>;
      if constexpr (kRows <= kMaxFoldedRows) {
        folded[kHint][kRows - 1][0] = dot_tile<M, kRows, 1, 2, H>;
        folded[kHint][kRows - 1][1] = dot_tile<M, kRows, 1, 4, H>;
      }
      fill<Index + 1>();
    }
  }
  constexpr TileTable() { fill(); }
};

INTELGEMM_INLINE Fetch fetch_for(const Dot& d, int streams, int64_t step) {
  const uintptr_t address = uintptr_t(d.weights) + uintptr_t(d.ahead);
  if (streams == 1) return {address, {kLine, 2 * kLine, 3 * kLine}, 4 * kLine};
  if (streams == 2) return {address, {step, kLine, step + kLine}, 2 * kLine};
  return {address, {step, 2 * step, (streams - 1) * step}, kLine};
}

template <class M>
void dot(const Dot& whole) {
  static constexpr TileTable<M> kTiles;
  const int hint = int(whole.hint);
  int done = whole.panels > kMaxPanels || whole.fold > kMaxPanels ? dot_streams<M>(whole) : 0;
  if (whole.panels == 1 && (whole.fold == 2 || whole.fold == 4) && whole.rows <= kMaxFoldedRows) {
    const int length = whole.fold == 4 ? whole.quads / 4 : whole.quads / 2;
    done = length * whole.fold;
    if (done > 0)
      kTiles.folded[hint][whole.rows - 1][whole.fold == 4](
          whole, fetch_for(whole, whole.fold, int64_t(length) * kLine));
  }
  if (done > 0) {
    if (done == whole.quads) return;
    Dot rest = whole;
    rest.weights += done * kLine, rest.x += done * kQuad, rest.quads -= done, rest.accumulate = true;
    rest.fold = 1, rest.hint = Hint::none;
    return dot<M>(rest);
  }
  Fetch fetch = fetch_for(whole, whole.panels, whole.panel_step);
  if (whole.rows <= M::kMaxRows && whole.panels <= M::panels(whole.rows)) {
    return kTiles.plain[hint][whole.rows - 1][whole.panels - 1](whole, fetch);
  }
  // Tiles of even height, so that no row count leaves a thin, slow last one.
  const int passes = (whole.rows + M::kMaxRows - 1) / M::kMaxRows;
  const int height = whole.rows / passes, taller = whole.rows % passes;
  // The tiles share the prefetching, so that memory stays busy through all of them.
  fetch.advance = (int(fetch.advance) + passes - 1) / passes;
  const uintptr_t fetch_end = fetch.address + uintptr_t(whole.quads) * kLine;
  Dot d = whole;
  for (int pass = 0, row = 0; pass < passes; ++pass, row += d.rows) {
    d.rows = height + (pass < taller);
    d.x = whole.x + row * whole.x_stride;
    for (int panel = 0, width; panel < whole.panels; panel += width) {
      width = smaller(M::panels(d.rows), whole.panels - panel);
      d.weights = whole.weights + panel * whole.panel_step;
      d.sums = whole.sums + row * kSumsStride + panel * kPanelWidth;
      kTiles.plain[fetch.address < fetch_end ? hint : int(Hint::none)][d.rows - 1][width - 1](d, fetch);
      // A tile advances once for each four lines, or for each quad if it has three or four panels.
      fetch.address += uintptr_t(fetch.advance * (width > 2 ? whole.quads : whole.quads * width / 4));
    }
  }
}

template <class M>
void dot_paired(const Dot& whole) {
  constexpr int kRows = M::panels(M::kMaxRows) >= 2 ? M::kMaxRows : 2;
  Dot d = whole;
  for (int row = 0; row < whole.rows;
       row += kRows, d.x += kRows * d.x_stride, d.sums += kRows * kSumsStride) {
    unroll<kRows>([&](auto i) {
      if (i + 1 == smaller(kRows, whole.rows - row))
        dot_tile<M, i.value + 1, 2, 1, Hint::none, 2 * kLine>(d, {});
    });
  }
}

}  // namespace
}  // namespace intelgemm
