// AMX-INT8: Sapphire Rapids onwards. Sixteen quads of a panel are one B tile as they lie. A range of
// ic that ends inside a tile reads on into mapped memory, against activations that are zero there.
//
// The instructions are wrapped here because GCC's intrinsics hide their memory operands from the
// optimizer, which then deletes the stores that feed them (GCC bug 114098).
#include "kernels/avx512.h"
#include "kernels/family.h"

namespace intelgemm {
namespace {

// Tiles 0 to 3 hold sums, 4 and 5 activations, 6 and 7 weights.
constexpr int kXTile = 4, kWeightTile = 6, kTiles = 8;
constexpr int kTileQuads = kInt8CutQuads;

struct alignas(kLine) TileConfig {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

template <int Tile>
INTELGEMM_INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
INTELGEMM_INLINE void store_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
INTELGEMM_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Sums, int X, int Weights>
INTELGEMM_INLINE void multiply_tiles() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(X), "i"(Weights));
}

// Any library may have used the tiles since our last call, and may count on its configuration. Their
// contents are not kept: the ABI makes them the caller's to save.
void enter(int rows, ThreadState& saved) {
  asm volatile("sttilecfg %0" : "=m"(saved) : : "memory");
  TileConfig config = {};
  config.palette = 1;
  for (int tile = 0; tile < kTiles; ++tile) {
    config.row_bytes[tile] = kLine;
    config.rows[tile] = uint8_t(tile < kWeightTile ? smaller(rows, kAmxRows) : kTileQuads);
  }
  asm volatile("ldtilecfg %0" : : "m"(config) : "memory");
}

// Live tiles would keep a sleeping core out of its deep idle states.
void leave(const ThreadState& saved) {
  Zmm::fence();
  if (saved.bytes[0] != 0) {
    asm volatile("ldtilecfg %0" : : "m"(saved) : "memory");
  } else {
    asm volatile("tilerelease" : : : "memory");
  }
}

// Height x Panels tiles of sums. Each multiply is issued as soon as its operands are asked for, so
// the next load runs beside it. `lines` of each panel are prefetched a step.
template <int Height, int Panels, Hint H>
void dot_tiles(const Dot& d, int lines) {
  constexpr int64_t kStride = kSumsStride * sizeof(int32_t);
  auto sums = [&](int tile) {
    return d.sums + tile / Panels * kAmxRows * kSumsStride + tile % Panels * kPanelWidth;
  };
  unroll<Height * Panels>([&](auto tile) INTELGEMM_LAMBDA {
    d.accumulate ? load_tile<tile.value>(sums(tile), kStride) : zero_tile<tile.value>();
  });
  // In locals, or each "memory" clobber would load them again.
  const uint8_t *weights = d.weights, *x = d.x;
  const int64_t x_stride = d.x_stride, panel_step = d.panel_step;
  uintptr_t ahead = uintptr_t(weights) + uintptr_t(d.ahead);
  for (int left = d.quads; left > 0; left -= kTileQuads) {
    unroll<Height * Panels>([&](auto tile) INTELGEMM_LAMBDA {
      constexpr int row = tile.value / Panels, panel = tile.value % Panels,
                    kWeights = kWeightTile + panel % 2;
      if constexpr (panel == 0) load_tile<kXTile + row>(x + row * kAmxRows * x_stride, x_stride);
      if constexpr (row == 0) load_tile<kWeights>(weights + panel * panel_step, kInt8QuadBytes);
      multiply_tiles<tile.value, kXTile + row, kWeights>();
      if constexpr (row == Height - 1) {
        for (int line = 0; line < lines; ++line)
          prefetch<H>(ahead + uintptr_t(panel * panel_step + line * kLine));
      }
    });
    weights += kTileQuads * kInt8QuadBytes;
    x += kTileQuads * kQuadInputs;
    ahead += uintptr_t(lines) * kLine;
  }
  unroll<Height * Panels>([&](auto tile) INTELGEMM_LAMBDA { store_tile<tile.value>(sums(tile), kStride); });
}

void multiply(const Dot& whole) {
  const int passes = int(ceil_div(whole.rows, 2 * kAmxRows)), lines = int(ceil_div(kTileQuads, passes));
  Dot d = whole;
  for (int pass = 0; pass < passes; ++pass) {
    const int row = pass * 2 * kAmxRows;
    const bool tall = whole.rows - row > kAmxRows;
    d.x = whole.x + row * whole.x_stride;
    d.ahead = whole.ahead + pass * lines * ceil_div(whole.quads, kTileQuads) * kLine;
    for (int panel = 0, width; panel < whole.panels; panel += width) {
      width = smaller(whole.panels - panel, tall ? 2 : 4);
      d.weights = whole.weights + panel * whole.panel_step;
      d.sums = whole.sums + row * kSumsStride + panel * kPanelWidth;
      specialize(pass * lines < kTileQuads ? d.hint : Hint::none, [&](auto hint) {
        if (tall)
          return specialize<1, 2>(width, [&](auto w) { dot_tiles<2, w.value, hint.value>(d, lines); });
        specialize<1, 2, 3, 4>(width, [&](auto w) { dot_tiles<1, w.value, hint.value>(d, lines); });
      });
    }
  }
}

struct Amx : Verbatim<Zmm> {
  static constexpr Limits kLimits = kAmxLimits;
};

constexpr Kernels with_tiles(Kernels kernels) {
  kernels.enter = enter;
  kernels.leave = leave;
  return kernels;
}

}  // namespace

constexpr Kernels kAmx = with_tiles(family<Amx>(multiply));

}  // namespace intelgemm
