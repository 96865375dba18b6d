// AMX-INT8: Sapphire Rapids onwards. Sixteen quads of a panel are one B tile as they lie. A range of
// ic that ends inside a tile reads on into mapped memory, against activations that are zero there.
//
// The instructions are wrapped here because GCC's intrinsics hide their memory operands from the
// optimizer, which then deletes the stores that feed them (GCC bug 114098).
#pragma once

#include "formats/int8.h"
#include "kernels/avx512.h"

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
inline void configure_tiles(int rows, ThreadState& saved) {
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
inline void restore_tiles(const ThreadState& saved) {
  Zmm::fence();
  if (saved.bytes[0] != 0) {
    asm volatile("ldtilecfg %0" : : "m"(saved) : "memory");
  } else {
    asm volatile("tilerelease" : : : "memory");
  }
}

// Outliers go through VNNI, beside the tiles.
struct Amx : Vnni {
  static constexpr Limits kLimits = kAmxLimits;
};

}  // namespace
}  // namespace intelgemm
