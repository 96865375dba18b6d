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

// What is `Streamed` is read once, so its hint keeps it from pushing the other operand out of L1.
template <int Tile, bool Streamed = false>
IG_INLINE void load_tile(const void* from, int64_t stride) {
  if constexpr (Streamed) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
  } else {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
  }
}

template <int Tile>
IG_INLINE void store_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
IG_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

// Either the rows are signed or the weights are.
template <int Sums, int X, int Weights, bool SignedRows = true>
IG_INLINE void multiply_tiles() {
  if constexpr (SignedRows) {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(X), "i"(Weights));
  } else {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(X), "i"(Weights));
  }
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

// What a pass over the weights does besides multiplying.
struct Pass {
  int lines;      // of each panel, that are prefetched with each tile of it
  int first_row;  // the sums of the rows before it are complete, if the Dot asks about that
};

// Height x Panels tiles of sums. Each multiply is issued as soon as its operands are asked for, so
// the next load runs beside it. Weights that several passes use are `Kept` in L1, and the rows stream by.
template <int Height, int Panels, Hint H, bool Kept, bool SignedRows>
void dot_tiles(const Dot& d, Pass pass) {
  constexpr int64_t kStride = kSumsStride * sizeof(int32_t), kTileBytes = kTileQuads * kInt8QuadBytes;
  auto sums = [&](int tile) {
    return d.sums + tile / Panels * kAmxRows * kSumsStride + tile % Panels * kPanelWidth;
  };
  unroll<Height * Panels>([&](auto tile) IG_LAMBDA {
    if (d.accumulate) return load_tile<tile.value, true>(sums(tile), kStride);
    zero_tile<tile.value>();
  });
  // In locals, or each "memory" clobber would load them again.
  const uint8_t *const first_weights = d.weights, *const first_x = d.x;
  const int64_t x_stride = d.x_stride, panel_step = d.panel_step, steps = ceil_div(d.quads, kTileQuads);
  auto multiply_step = [&](int64_t step, int64_t ahead) IG_LAMBDA {
    const uint8_t *const weights = first_weights + step * kTileBytes, *const x = first_x + step * kLine;
    const uintptr_t fetched = uintptr_t(first_weights) + uintptr_t(ahead + step * pass.lines * kLine);
    unroll<Height * Panels>([&](auto tile) IG_LAMBDA {
      constexpr int row = tile.value / Panels, panel = tile.value % Panels, kW = kWeightTile + panel % 2;
      if constexpr (panel == 0) load_tile<kXTile + row, Kept>(x + row * kAmxRows * x_stride, x_stride);
      if constexpr (row == 0) load_tile<kW, !Kept>(weights + panel * panel_step, kInt8QuadBytes);
      multiply_tiles<tile.value, kXTile + row, kW, SignedRows>();
      if constexpr (row == Height - 1) {
        for (int i = 0; i < pass.lines; ++i) prefetch<H>(fetched + uintptr_t(panel * panel_step + i * kLine));
      }
    });
  };
  // The panels are cut into parts, which take turns. Near its end, a part prefetches the next Dot's.
  const int64_t parts = Kept || d.fold <= Panels ? 1 : d.fold / Panels, length = ceil_div(steps, parts);
  for (int64_t first = 0; first < length; ++first) {
    const bool turns = parts > 1 && first * kTileBytes + d.ahead >= length * kTileBytes;
    const int64_t ahead = !turns ? d.ahead : d.following ? d.following + d.ahead - length * kTileBytes : 0;
    for (int64_t step = first; step < steps; step += length) multiply_step(step, ahead);
  }
  // Storing the sums waits for the multiplies, so the vector units finish the earlier rows first.
  if (d.rows_done && pass.first_row > 0) d.rows_done(d.context, pass.first_row);
  unroll<Height * Panels>([&](auto tile) IG_LAMBDA { store_tile<tile.value>(sums(tile), kStride); });
}

template <Hint H, bool Kept, bool SignedRows>
void dot_pass(const Dot& d, bool tall, int width, Pass pass) {
  if (tall)
    return specialize<1, 2>(width, [&](auto w) { dot_tiles<2, w.value, H, Kept, SignedRows>(d, pass); });
  specialize<1, 2, 3, 4>(width, [&](auto w) { dot_tiles<1, w.value, H, Kept, SignedRows>(d, pass); });
}

template <bool SignedRows>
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
        (passes > 1 ? dot_pass<hint.value, true, SignedRows>
                    : dot_pass<hint.value, false, SignedRows>)(d, tall, width, {lines, row});
      });
    }
  }
}

// A group fills half a tile of weights, or a quarter. The rest stays zero, and cancels whatever follows the
// group's activations. The tiles take all the rows first, so that no vector instruction waits for one.
template <FormatId Id, bool Offsets>
class TileUnit {
 public:
  static constexpr int kMaxPanels = 2;

  template <int Panels>
  void multiply(const UnitWork& work) {
    unroll<groups_in_unit(Id)>([&](auto group) IG_LAMBDA {
      Factors<Zmm, Offsets> factors[Panels];
      unroll<Panels>([&](auto panel) IG_LAMBDA {
        factors[panel].read(work.header + panel * work.panel_step, group);
        unroll<kQuads>([&](auto quad) IG_LAMBDA {
          codes_[panel][quad] =
              codes_of<Zmm, Id>(work.codes + panel * work.panel_step, group * kQuads + quad);
        });
        load_tile<kWeightTile + panel.value>(codes_[panel], kLine);
      });
      for (int first = 0; first < work.rows; first += 2 * kAmxRows) {
        unroll<2>([&](auto half) IG_LAMBDA {
          const int row = first + half * kAmxRows;
          if (row >= work.rows) return;
          load_tile<kXTile + half.value>(work.row(row).q + group * kQuads * kQuadInputs, work.x_stride);
          unroll<Panels>([&](auto panel) IG_LAMBDA {
            constexpr int kSums = 2 * half.value + panel.value;
            zero_tile<kSums>();
            multiply_tiles<kSums, kXTile + half.value, kWeightTile + panel.value>();
            store_tile<kSums>(sums_ + row * Panels + panel, Panels * kLine);
          });
        });
      }
      for (int row = 0; row < work.rows; ++row) {
        const EncodedUnit& x = work.row(row);
        unroll<Panels>([&](auto panel) IG_LAMBDA {
          const int at = row * Panels + panel;
          factors[panel].add(sums_[at] + uint32_t(x.start[group]), x.start_as_float[group],
                             work.running + at * kPanelWidth);
        });
      }
    });
  }

 private:
  static constexpr int kQuads = kUnitQuads / groups_in_unit(Id);
  Zmm::Words codes_[kMaxPanels][kTileQuads] = {};
  Zmm::Words sums_[kRunningLines];
};

// Outliers go through VNNI, beside the tiles.
struct Amx : Vnni {
  static constexpr Limits kLimits = kAmxLimits;
};

constexpr Kernels with_tiles(Kernels kernels) {
  kernels.enter = enter;
  kernels.leave = leave;
  return kernels;
}

}  // namespace

constexpr Kernels kAmx = with_tiles(family<Amx, multiply<true>, multiply<false>, TileUnit>());

}  // namespace intelgemm
