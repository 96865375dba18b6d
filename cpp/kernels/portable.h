// Plain C++ with the compiler's generic vectors, for any little-endian CPU.
#pragma once

#include "formats/int8.h"
#include "kernels/int8/tile.h"
#include "kernels/vectors.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a quad's first input is its low byte");

namespace intelgemm {
namespace {

struct Generic : Vectors<16> {
  static Words widen(const void* x) { return __builtin_convertvector(load<Halves>(x), Words); }
  static Floats from_bfloat16(const void* x) { return Floats(widen(x) << 16); }
  static void unpack_bfloat16(const uint8_t* x, Floats* two) {
    two[0] = from_bfloat16(x);
    two[1] = from_bfloat16(x + kBytes / 2);
  }

  static Floats from_float16(const void* x) {
    const Words half = widen(x);
    const Words magnitude = (half & 0x7FFFu) << 13;
    // The product moves the exponent's bias, and normalizes a denormal.
    Words bits = magnitude >= 0x0F800000u ? magnitude | 0x7F800000u : Words(Floats(magnitude) * 0x1p112f);
    return Floats(bits | (half & 0x8000u) << 16);
  }

  static Halves to_float16(Floats y) {
    const Words magnitude = Words(y) & 0x7FFFFFFFu;
    // Beside 0.5, a float's last bit is worth float16's smallest denormal.
    const Words denormal = Words(Floats(magnitude) + 0.5f) - 0x3F000000u;
    const Words normal = (magnitude - 0x38000000u + 0xFFFu + (magnitude >> 13 & 1u)) >> 13;
    const Words beyond = magnitude > 0x7F800000u ? Words{} + 0x7E00u : Words{} + 0x7C00u;
    const Words half = magnitude >= 0x47800000u ? beyond : magnitude < 0x38800000u ? denormal : normal;
    return narrow(half | (Words(y) >> 16 & 0x8000u));
  }

  static Halves narrow(Words y) { return __builtin_convertvector(y, Halves); }
  static Floats add_product(Floats a, Floats b, Floats c) {
    auto lane = [&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); };
    return Floats{lane(0), lane(1), lane(2), lane(3)};
  }
  static Floats add_exact_product(Floats a, Floats b, Floats c) { return a * b + c; }
  // The doubles are exact, so the one rounding is that to float.
  static Floats add_integer_product(Floats a, Floats b, Floats c) {
    for (int i = 0; i < kLanes; ++i) c[i] = float(double(a[i]) * double(b[i]) + double(c[i]));
    return c;
  }
  static Floats from_int16(const void* x) {
    return __builtin_convertvector(Ints(widen(x) << 16) >> 16, Floats);
  }
  static Floats from_doubles(const double* x) {
    return Floats{float(x[0]), float(x[1]), float(x[2]), float(x[3])};
  }
  static Doubles to_doubles(const float* x) { return Doubles{x[0], x[1]}; }
  static Words look_up(const uint8_t* table, Words x) {
    uint8_t bytes[kBytes];
    store(bytes, x);
    for (uint8_t& byte : bytes) byte = table[byte];
    return load<Words>(bytes);
  }
  static Shorts multiply_pairs(Words a, Words b) {
    return (Shorts(a) & 0xFF) * (Shorts(b << 8 & 0xFF00FF00u) >> 8) +
           (Shorts(a) >> 8 & 0xFF) * (Shorts(b) >> 8);
  }
  static Words add_halves(Shorts x) { return Words((Ints(Words(x) << 16) >> 16) + (Ints(x) >> 16)); }
  static Words multiply_halves(Words a, Words b) {
    return Words(Ints(a << 16) >> 16) * Words(Ints(b << 16) >> 16) +
           Words(Ints(a) >> 16) * Words(Ints(b) >> 16);
  }
  static Shorts add_pairs(Shorts x) { return multiply_pairs(Words{} + 0x01010101u, Words(x)); }
  static Words in_both_halves(const uint8_t* x) { return lower_twice(widen(x)); }
  static Words lower_twice(Words x) { return (x & 0xFFFF) | x << 16; }
  static void keep_in_order(Shorts&) {}
  static uint32_t nonzero_words(Words x) { return sum_of_lanes(Words(x != 0) & Words{1, 2, 4, 8}); }
  // Beside 1.5 * 2^23, a float's last bit is worth 1.
  static Ints round(Floats x) { return Ints(x + 0x1.8p23f) - 0x4B400000; }
  static void store_bytes(int8_t* to, const Ints (&q)[4], bool) {
    for (int i = 0; i < kBytes; ++i) to[i] = int8_t(q[i / kLanes][i % kLanes]);
  }
  static Words sum_bytes(Words x) { return (x & 0xFF) + (x >> 8 & 0xFF) + (x >> 16 & 0xFF) + (x >> 24); }
  template <class T>
  static void store_past_cache(void* to, T y) {
    store(to, y);
  }
  static void fence() {}
};

// Byte 0 or 1 of each pair, widened.
template <int Byte, bool Signed>
Generic::Shorts byte_of_pairs(Generic::Words x) {
  using Shorts = Generic::Shorts;
  if constexpr (Signed) return Shorts(Byte == 0 ? x << 8 & 0xFF00FF00u : x) >> 8;
  return Shorts(x >> 8 * Byte) & 0xFF;
}

// A product fits 16 bits, which is the multiply that every vector unit has.
template <int QuadStep = kInt8QuadBytes, bool SignedWeights = false>
void portable_dot(const Dot& d) {
  using Shorts = Generic::Shorts;
  using Words = Generic::Words;
  for (int panel = 0; panel < d.panels; ++panel) {
    for (int row = 0; row < d.rows; ++row) {
      int32_t* sums = d.sums + row * kSumsStride + panel * kPanelWidth;
      Words totals[4] = {};
      if (d.accumulate) __builtin_memcpy(totals, sums, kLine);
      for (int64_t quad = 0; quad < d.quads; ++quad) {
        const uint8_t* line = d.weights + panel * d.panel_step + quad * QuadStep;
        const Words x = Words{} + load<uint32_t>(d.x + row * d.x_stride + quad * kQuadInputs);
        const Shorts even = byte_of_pairs<0, !SignedWeights>(x), odd = byte_of_pairs<1, !SignedWeights>(x);
        unroll<4>([&](int part) IG_LAMBDA {
          const Words w = load<Words>(line + part * Generic::kBytes);
          totals[part] += Generic::add_halves(byte_of_pairs<0, SignedWeights>(w) * even) +
                          Generic::add_halves(byte_of_pairs<1, SignedWeights>(w) * odd);
        });
      }
      __builtin_memcpy(sums, totals, kLine);
    }
  }
}

struct Portable : Verbatim<Generic> {
  static constexpr Limits kLimits = kPortableLimits;
  static constexpr bool kHasVnni = false;
  static V::Words accumulate(V::Words sums, V::Words weights, V::Words x) {
    return sums + V::add_halves(V::multiply_pairs(weights, x));
  }
};

}  // namespace
}  // namespace intelgemm
