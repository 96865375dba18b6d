// Executes AVX512-VNNI, AVX-VNNI, AVX512-BF16 and AVX512-VBMI instructions, after Intel's
// Software Developer's Manual, volume 2.
#include "xeon_emulator.h"

#include <immintrin.h>
#include <string.h>

static int32_t saturate(int64_t x) { return x > INT32_MAX ? INT32_MAX : x < INT32_MIN ? INT32_MIN : x; }

static int64_t dot_bytes(const vector* a, const vector* b, int lane) {
  int sum = 0;
  for (int i = 4 * lane; i < 4 * lane + 4; i++) sum += a->u8[i] * b->i8[i];
  return sum;
}

static int64_t dot_words(const vector* a, const vector* b, int lane) {
  return (int64_t)a->i16[2 * lane] * b->i16[2 * lane] + a->i16[2 * lane + 1] * b->i16[2 * lane + 1];
}

// Whatever MXCSR says: denormals become zero, NaNs become quiet, and ties round to even.
static uint16_t to_bf16(uint32_t x) {
  if (!(x & 0x7F800000)) return x >> 16 & 0x8000;
  if ((x & 0x7FFFFFFF) > 0x7F800000) return x >> 16 | 0x40;
  return (x + 0x7FFF + (x >> 16 & 1)) >> 16;
}

// Two fused multiply-adds, the odd pair first, rounding to nearest even without denormals.
static uint32_t dot_bf16(uint32_t sum, const vector* a, const vector* b, int lane) {
  unsigned saved = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  for (int i = 2 * lane + 1; i >= 2 * lane; i--)  // Volatile, so that it stays between the two.
    __asm__ volatile("vfmadd231ss %2, %1, %0"
                     : "+x"(sum)
                     : "x"((uint32_t)a->u16[i] << 16), "x"((uint32_t)b->u16[i] << 16));
  _mm_setcsr(saved);
  return sum;
}

// Indexes two tables of `length` bytes as one.
static uint8_t look_up(int index, const vector* first, const vector* second, int length) {
  return (index & length ? second : first)->u8[index & (length - 1)];
}

// Lane i of the result, from the destination's old value d and the sources a (vvvv) and b (rm).
static uint32_t compute(enum op op, int length, int i, const vector* d, const vector* a, const vector* b) {
  switch (op) {
    case VPDPBUSD:
    case VEX_VPDPBUSD:
      return d->i32[i] + dot_bytes(a, b, i);
    case VPDPBUSDS:
    case VEX_VPDPBUSDS:
      return saturate(d->i32[i] + dot_bytes(a, b, i));
    case VPDPWSSD:
    case VEX_VPDPWSSD:
      return d->i32[i] + dot_words(a, b, i);
    case VPDPWSSDS:
    case VEX_VPDPWSSDS:
      return saturate(d->i32[i] + dot_words(a, b, i));
    case VCVTNEPS2BF16:
      return to_bf16(b->u32[i]);
    case VCVTNE2PS2BF16:
      return to_bf16(i < length / 4 ? b->u32[i] : a->u32[i - length / 4]);
    case VDPBF16PS:
      return dot_bf16(d->u32[i], a, b, i);
    case VPERMB:
      return look_up(a->u8[i], b, b, length);
    case VPERMI2B:
      return look_up(d->u8[i], a, b, length);
    case VPERMT2B:
      return look_up(a->u8[i], d, b, length);
    case VPMULTISHIFTQB:
      return (uint8_t)__rorq(b->u64[i / 8], a->u8[i] & 63);
    default:
      __builtin_unreachable();
  }
}

// Where element i feeds only lane i, the CPU does not touch the elements that the mask leaves out.
static vector load(const struct instruction* in, uint64_t mask) {
  const struct encoding* e = &encodings[in->op];
  if (in->op == VCVTNE2PS2BF16 || e->feature == AVX512_VBMI) mask = UINT64_MAX;
  const uint8_t* source = address(in, 1);
  vector value = {0};
  for (int i = 0; i < in->length; i++)
    if (mask >> (i >> __builtin_ctz(e->element)) & 1)
      value.u8[i] = source[in->broadcast ? i & (e->element - 1) : i];
  return value;
}

enum outcome execute_vector(const struct instruction* in, ucontext_t* context) {
  uint64_t mask = in->opmask ? read_opmask(context, in->opmask) : UINT64_MAX;
  vector d = read_vector(context, in->reg), a = read_vector(context, in->vvvv);
  vector b = in->in_memory ? load(in, mask) : read_vector(context, in->rm);
  vector result = {0};  // Bytes past the last lane end up zero.
  int lane = encodings[in->op].lane, lanes = in->length / (in->op == VCVTNEPS2BF16 ? 4 : lane);
  for (int i = 0; i < lanes; i++) {
    bool active = mask >> i & 1;
    if (!active && in->zeroing) continue;
    uint32_t value = active ? compute(in->op, in->length, i, &d, &a, &b) : 0;
    if (lane == 1) result.u8[i] = active ? value : d.u8[i];
    if (lane == 2) result.u16[i] = active ? value : d.u16[i];
    if (lane == 4) result.u32[i] = active ? value : d.u32[i];
  }
  write_vector(context, in->reg, &result);
  return EXECUTED;
}
