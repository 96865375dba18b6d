// Checks and executes tile instructions, after Intel's Software Developer's Manual, volume 2
// (the instruction pages, and "Intel AMX Instruction Exception Classes").
#include "xeon_emulator.h"

#include <immintrin.h>
#include <string.h>

enum { TILES = 8, MAX_ROWS = 16, MAX_COLSB = 64 };

// The operand of LDTILECFG. The last eight entries of each array are reserved.
struct config {
  uint8_t palette, start_row, reserved[14];
  uint16_t colsb[16];
  uint8_t rows[16];
};

static __thread struct config config;
static __thread __m512i tiles[TILES][MAX_ROWS];  // Nothing can observe bytes outside a tile's shape.

// ---- Checking ----

// Unless the condition holds, prints why and returns the fault from the caller.
#define REQUIRE(condition, fault, ...)                                               \
  do                                                                                 \
    if (!(condition)) return report(in, "#" #fault ": " __VA_ARGS__), FAULT_##fault; \
  while (0)

static enum outcome check_config(const struct instruction* in, const struct config* c) {
  REQUIRE(c->palette == 1, GP, "palette %d does not exist", c->palette);
  for (int i = 2; i < 64; i++) {
    bool reserved = i < 16 || (i >= 32 && i < 48) || i >= 56;
    REQUIRE(!reserved || !((const uint8_t*)c)[i], GP, "reserved byte %d is not zero", i);
  }
  for (int t = 0; t < TILES; t++)
    REQUIRE(c->rows[t] <= MAX_ROWS && c->colsb[t] <= MAX_COLSB && !c->rows[t] == !c->colsb[t], GP,
            "tmm%d cannot have %d rows of %d bytes", t, c->rows[t], c->colsb[t]);
  return EXECUTED;
}

static enum outcome check_tiles(const struct instruction* in, enum operands operands) {
  const uint8_t* rows = config.rows;
  const uint16_t* colsb = config.colsb;
  const int c = in->reg, a = in->rm, b = in->vvvv, used[] = {c, a, b};
  REQUIRE(config.palette, UD, "this thread has no tile configuration");
  for (int i = 0; i < (operands == THREE_TILES ? 3 : 1); i++) {
    int t = used[i];
    REQUIRE(t < TILES && rows[t], UD, "tmm%d is not configured", t);
    REQUIRE(operands == TILE || colsb[t] % 4 == 0, UD, "tmm%d has colsb %d, not a multiple of 4", t,
            colsb[t]);
  }
  if (operands == TILE_AND_MEMORY)
    REQUIRE(config.start_row < rows[c], UD, "start_row %d is outside tmm%d", config.start_row, c);
  if (operands == THREE_TILES) {
    REQUIRE(c != a && c != b && a != b, UD, "tmm%d += tmm%d * tmm%d repeats a tile", c, a, b);
    REQUIRE(rows[c] == rows[a] && colsb[c] == colsb[b] && colsb[a] == 4 * rows[b], UD,
            "shapes (rows x colsb) do not match in tmm%d (%dx%d) += tmm%d (%dx%d) * tmm%d (%dx%d)", c,
            rows[c], colsb[c], a, rows[a], colsb[a], b, rows[b], colsb[b]);
  }
  REQUIRE(tile_data_permitted(), NM, "no permission from arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA)");
  return EXECUTED;
}

// ---- Executing ----

// Widen the high or the low byte of each 16-bit lane.
static __m512i high_bytes(__m512i v, bool sign) {
  return sign ? _mm512_srai_epi16(v, 8) : _mm512_srli_epi16(v, 8);
}
static __m512i low_bytes(__m512i v, bool sign) { return high_bytes(_mm512_slli_epi16(v, 8), sign); }

// C (reg) += A (rm) * B (vvvv). Four bytes of A's row m meet four bytes of each column in B's
// row k. Sums wrap modulo 2^32.
static void multiply_int8(const struct instruction* in, bool a_signed, bool b_signed) {
  for (int k = 0; k < config.rows[in->vvvv]; k++) {
    __m512i low = low_bytes(tiles[in->vvvv][k], b_signed), high = high_bytes(tiles[in->vvvv][k], b_signed);
    for (int m = 0; m < config.rows[in->reg]; m++) {
      __m512i a = _mm512_set1_epi32(((const int32_t*)&tiles[in->rm][m])[k]);
      __m512i sum = _mm512_add_epi32(_mm512_madd_epi16(low_bytes(a, a_signed), low),
                                     _mm512_madd_epi16(high_bytes(a, a_signed), high));
      tiles[in->reg][m] = _mm512_add_epi32(tiles[in->reg][m], sum);
    }
  }
}

// Widen the high or the low bfloat16 of each 32-bit lane.
static __m512 high_bf16(__m512i v) { return (__m512)(v & _mm512_set1_epi32(~0xFFFF)); }
static __m512 low_bf16(__m512i v) { return (__m512)_mm512_slli_epi32(v, 16); }

// Even and odd products are summed apart, then added to each other, then to C.
static void multiply_bf16(const struct instruction* in) {
  // Round to nearest even, no denormals. Returning from the signal restores the program's MXCSR.
  _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  for (int m = 0; m < config.rows[in->reg]; m++) {
    __m512 even = {0}, odd = {0};
    for (int k = 0; k < config.rows[in->vvvv]; k++) {
      __m512i a = _mm512_set1_epi32(((const int32_t*)&tiles[in->rm][m])[k]), b = tiles[in->vvvv][k];
      even = _mm512_fmadd_ps(low_bf16(a), low_bf16(b), even);
      odd = _mm512_fmadd_ps(high_bf16(a), high_bf16(b), odd);
    }
    tiles[in->reg][m] = (__m512i)((__m512)tiles[in->reg][m] + (even + odd));
  }
}

void clear_tile_data(void) { memset(tiles, 0, sizeof tiles); }

static enum outcome configure(const struct instruction* in, const struct config* source) {
  struct config next;
  memcpy(&next, source, sizeof next);
  if (next.palette && check_config(in, &next) != EXECUTED) return FAULT_GP;
  config = next.palette ? next : (struct config){0};  // Palette 0 releases, whatever follows it.
  clear_tile_data();
  return EXECUTED;
}

enum outcome execute_tile(const struct instruction* in) {
  if (in->op == LDTILECFG) return configure(in, address(in, 1));
  if (in->op == TILERELEASE) return configure(in, &(struct config){0});
  if (in->op == STTILECFG) return memcpy(address(in, 1), &config, sizeof config), EXECUTED;

  enum outcome checked = check_tiles(in, encodings[in->op].operands);
  if (checked != EXECUTED) return checked;
  __m512i* tile = tiles[in->reg];
  int rows = config.rows[in->reg], colsb = config.colsb[in->reg];
  switch (in->op) {
    case TILELOADD:
    case TILELOADDT1:
      for (int r = config.start_row; r < rows; r++) memcpy(&tile[r], address(in, r), colsb);
      break;
    case TILESTORED:
      for (int r = config.start_row; r < rows; r++) memcpy(address(in, r), &tile[r], colsb);
      break;
    case TILEZERO:
      memset(tile, 0, sizeof *tiles);
      break;
    case TDPBSSD:
      multiply_int8(in, true, true);
      break;
    case TDPBSUD:
      multiply_int8(in, true, false);
      break;
    case TDPBUSD:
      multiply_int8(in, false, true);
      break;
    case TDPBUUD:
      multiply_int8(in, false, false);
      break;
    default:
      multiply_bf16(in);
  }
  config.start_row = 0;
  return EXECUTED;
}
