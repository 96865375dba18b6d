// Checks the vector instructions, as the assembler encodes them, against plain C. Where the host
// has an instruction, this checks the plain C against the hardware instead.
#include "check.h"

typedef union {
  uint8_t u8[64];
  int8_t i8[64];
  uint16_t u16[32];
  int16_t i16[32];
  uint32_t u32[16];
  int32_t i32[16];
  float f32[16];
  uint64_t u64[8];
} vector;
struct {
  vector zmm[32];
  uint64_t k[8];
} state, wanted;
vector memory;

enum op {
  vpdpbusd,
  vpdpbusds,
  vpdpwssd,
  vpdpwssds,
  vdpbf16ps,
  vcvtneps2bf16,
  vcvtne2ps2bf16,
  vpermb,
  vpermi2b,
  vpermt2b,
  vpmultishiftqb
};
enum { MEM = -1, BROADCAST = -2 };
struct form {
  enum op op;
  int length, d, a, b, k;
  bool zeroing;
};

// ---- The reference ----

static float flush(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

static uint16_t narrow(float x) {
  if (isnan(x)) return (vector){.f32 = {x}}.u16[1] | 0x40;
  int exponent;
  float fraction = frexpf(flush(x), &exponent);
  return (vector){.f32 = {ldexpf(rintf(256 * fraction), exponent - 8)}}.u16[1];
}

static vector unmasked(enum op op, int n, vector d, vector a, vector b) {
  vector r = d;
  uint8_t table[128];
  memcpy(table, op == vpermt2b ? &d : &a, n), memcpy(table + n, &b, n);
  for (int i = 0; i < n / 4; i++) {
    double sum = d.i32[i];
    for (int j = 4 * i; j < 4 * i + 4 && op <= vpdpbusds; j++) sum += a.u8[j] * b.i8[j];
    for (int j = 2 * i; j < 2 * i + 2 && op > vpdpbusds; j++) sum += a.i16[j] * b.i16[j];
    if (op == vpdpbusd || op == vpdpwssd) r.u32[i] = (int64_t)sum;
    if (op == vpdpbusds || op == vpdpwssds) r.i32[i] = fmin(fmax(sum, INT32_MIN), INT32_MAX);
    for (int j = 2 * i + 1; j >= 2 * i && op == vdpbf16ps; j--)
      r.f32[i] = flush(fmaf(flush(widen(a.u16[j])), flush(widen(b.u16[j])), flush(r.f32[i])));
    if (op == vcvtneps2bf16 || op == vcvtne2ps2bf16)
      r.u16[i] = narrow(b.f32[i]), r.u16[n / 4 + i] = narrow(a.f32[i]);
  }
  for (int i = 0; i < n; i++) {
    if (op == vpermb) r.u8[i] = b.u8[a.u8[i] % n];
    if (op == vpermi2b) r.u8[i] = table[d.u8[i] % (2 * n)];
    if (op == vpermt2b) r.u8[i] = table[a.u8[i] % (2 * n)];
    if (op == vpmultishiftqb) r.u8[i] = ((__uint128_t)b.u64[i / 8] << 64 | b.u64[i / 8]) >> a.u8[i] % 64;
  }
  return r;
}

// Half the words are extremes: of int32, of bytes and words, and of rounding to bfloat16.
static void randomize(vector* v, bool finite) {
  static const uint32_t extremes[] = {0,          0x7FFFFFFF, 0x80000000, 0xFFFFFFFF, 0x80808080,
                                      0x7F7F7F7F, 0x80008000, 0x7F800000, 0xFF800001, 0x7F7FFFFF,
                                      0x007FFFFF, 0x3F808000, 0x3F818000};
  for (int i = 0; i < 16; i++) v->u32[i] = lrand48() % 2 ? mrand48() : extremes[lrand48() % 13];
  for (int i = 0; finite && i < 32; i++)  // Between 2^-7 and 2, or denormal.
    v->u16[i] = (mrand48() & 0x807F) | (lrand48() % 8 ? 0x3C00 | (mrand48() & 0x380) : 0);
}

// Fills every register at random, and works out what they should all hold after the instruction.
static void prepare(struct form f, bool low_zeroed) {
  for (int i = 0; i <= 32; i++) randomize(i < 32 ? &state.zmm[i] : &memory, f.op == vdpbf16ps);
  for (int i = 0; i < 8; i++) state.k[i] = (uint64_t)mrand48() << 32 ^ mrand48();
  wanted = state;
  if (low_zeroed) memset(wanted.zmm, 0, 16 * sizeof(vector));
  vector *d = &wanted.zmm[f.d], b = f.b < 0 ? memory : wanted.zmm[f.b];
  for (int i = 0; f.b == BROADCAST && i < 64; i++) b.u8[i] = memory.u8[i % (f.op == vpmultishiftqb ? 8 : 4)];
  vector r = unmasked(f.op, f.length, *d, wanted.zmm[f.a], b);
  int lane = f.op >= vpermb          ? 1
             : f.op >= vcvtneps2bf16 ? 2
                                     : 4,
      size = f.length / (f.op == vcvtneps2bf16 ? 2 : 1);
  for (int i = 0; i < 64; i++)
    d->u8[i] = i >= size ? 0 : !f.k || state.k[f.k] >> i / lane & 1 ? r.u8[i] : f.zeroing ? 0 : d->u8[i];
}

// ---- The forms ----

#define EACH(list, text) ".irp i," list "\n" text "\n.endr\n"
#define EACH_ZMM(text) \
  EACH("0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31", text)
#define EACH_K(text) EACH("0,1,2,3,4,5,6,7", text)

// Runs `text` on `state`, with the address of `memory` in rax.
#define FORM(text, ...)                                                                                     \
  for (int i = 0; i < 50; i++) {                                                                            \
    prepare((struct form){__VA_ARGS__}, strstr(text, "vzeroall"));                                          \
    __asm__ volatile(EACH_ZMM("vmovups state+64*\\i(%rip), %zmm\\i") EACH_K(                                \
        "kmovq state+2048+8*\\i(%rip), %k\\i") "lea memory(%rip), %rax\n" text                              \
                                               "\n" EACH_ZMM("vmovups %zmm\\i, state+64*\\i(%rip)") EACH_K( \
                                                   "kmovq %k\\i, state+2048+8*\\i(%rip)") "vzeroupper");    \
    __asm__ volatile("" : : : "rax", "r9", "r13", "memory");                                                \
    check(!memcmp(&state, &wanted, sizeof state), text, __LINE__);                                          \
  }

// After VZEROALL, parts of the signal frame are in XSAVE's initial state.
#define FORMS(op, v, n)                                                                                      \
  FORM(#op " %" v "3, %" v "2, %" v "1", op, n, 1, 2, 3)                                                     \
  FORM(#op " %" v "31, %" v "8, %" v "16{%k1}", op, n, 16, 8, 31, 1)                                         \
  FORM(#op " %" v "9, %" v "23, %" v "15{%k7}{z}", op, n, 15, 23, 9, 7, true)                                \
  FORM(#op " %" v "26, %" v "26, %" v "26", op, n, 26, 26, 26)                                               \
  FORM("vzeroall;" #op " %" v "17, %" v "18, %" v "0", op, n, 0, 18, 17)                                     \
  FORM(#op " memory(%rip), %" v "30, %" v "7", op, n, 7, 30, MEM)                                            \
  FORM("add $128, %rax;" #op " -128(%rax), %" v "4, %" v "27{%k2}", op, n, 27, 4, MEM, 2)                    \
  FORM("lea -41(%rax), %r13; mov $5, %r9;" #op " 1(%r13,%r9,8), %" v "0, %" v "5{%k4}{z}", op, n, 5, 0, MEM, \
       4, true)
#define BROADCAST_FORMS(op, v, n, copies) \
  FORMS(op, v, n)                         \
  FORM("sub $24, %rax;" #op " 24(%rax){1to" #copies "}, %" v "20, %" v "6{%k3}", op, n, 6, 20, BROADCAST, 3)
#define VEX_FORMS(op, v, n)                                         \
  FORM("{vex} " #op " %" v "15, %" v "9, %" v "1", op, n, 1, 9, 15) \
  FORM("sub $32, %rax; {vex} " #op " 32(%rax), %" v "2, %" v "12", op, n, 12, 2, MEM)
#define CONVERT_FORMS(v, half, n, copies)                                                                 \
  FORM("vcvtneps2bf16 %" v "19, %" half "10", vcvtneps2bf16, n, 10, 0, 19)                                \
  FORM("vcvtneps2bf16 %" v "2, %" half "29{%k5}", vcvtneps2bf16, n, 29, 0, 2, 5)                          \
  FORM("sub $8, %rax; vcvtneps2bf16 8(%rax){1to" #copies "}, %" half "3{%k6}{z}", vcvtneps2bf16, n, 3, 0, \
       BROADCAST, 6, true)

#define BYTES(op)      \
  FORMS(op, "xmm", 16) \
  FORMS(op, "ymm", 32) \
  FORMS(op, "zmm", 64)
#define WIDE(op, x, y, z)           \
  BROADCAST_FORMS(op, "xmm", 16, x) \
  BROADCAST_FORMS(op, "ymm", 32, y) \
  BROADCAST_FORMS(op, "zmm", 64, z)
#define VNNI(op)                              \
  WIDE(op, 4, 8, 16) VEX_FORMS(op, "xmm", 16) \
  VEX_FORMS(op, "ymm", 32)

// Unoptimized, so that the compiler keeps nothing in the registers that the forms overwrite.
__attribute__((optimize(0), noipa)) static void test_forms(void) {
  VNNI(vpdpbusd)
  VNNI(vpdpbusds)
  VNNI(vpdpwssd)
  VNNI(vpdpwssds)
  WIDE(vdpbf16ps, 4, 8, 16)
  WIDE(vcvtne2ps2bf16, 4, 8, 16)
  WIDE(vpmultishiftqb, 2, 4, 8)
  BYTES(vpermb)
  BYTES(vpermi2b)
  BYTES(vpermt2b)
  CONVERT_FORMS("xmm", "xmm", 16, 4)
  CONVERT_FORMS("ymm", "xmm", 32, 8)
  CONVERT_FORMS("zmm", "ymm", 64, 16)
  FORM("sub $64, %rax; vcvtneps2bf16 64(%rax), %ymm4", vcvtneps2bf16, 64, 4, 0, MEM)
}

static void test_faults(void) {
  uint8_t* last_eight = guarded_page() + 4096 - 8;
  signal(SIGSEGV, leave), signal(SIGILL, leave);
#define MASKED(op, mask)                                                \
  __asm__ volatile("kmovd %1, %%k1;" op " (%0), %%zmm1, %%zmm0%{%%k1%}" \
                   :                                                    \
                   : "r"(last_eight), "r"(mask)                         \
                   : "xmm0")
  CAUGHT(0, MASKED("vpdpbusd", 3));
  CAUGHT(SIGSEGV, MASKED("vpdpbusd", 7));
  CAUGHT(SIGSEGV, MASKED("vpermb", 1));
  CAUGHT(0, __asm__ volatile(
                ".byte 0x62, 0xF2, 0x75, 0x48, 0x50, 0xC2" : : : "xmm0"));       // vpdpbusd; and then with
  CAUGHT(SIGILL, __asm__ volatile(".byte 0x62, 0xF2, 0x75, 0xC8, 0x50, 0xC2"));  // zeroing but no mask,
  CAUGHT(SIGILL, __asm__ volatile(".byte 0x62, 0xF2, 0x75, 0x68, 0x50, 0xC2"));  // 128-byte vectors,
  CAUGHT(SIGILL, __asm__ volatile(".byte 0x62, 0xF2, 0x75, 0x58, 0x50, 0xC2"));  // a broadcast register.
}

int main(void) {
  if (cpuid_is_complete()) {
    CHECK(__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avxvnni"));
    CHECK(__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi"));
  }
  test_forms();
  test_faults();
  return summary("vectors");
}
