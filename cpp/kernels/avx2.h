// AVX2 with F16C and FMA: Haswell and Zen onwards.
#pragma once

#include <immintrin.h>

#include "kernels/int8/spill.h"
#include "kernels/int8/tile.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

struct Ymm : Vectors<32> {
  static Floats from_bfloat16(const void* x) {
    return Floats(Words(_mm256_cvtepu16_epi32(load<__m128i>(x))) << 16);
  }
  static void unpack_bfloat16(const void* x, Floats* two) {
    two[0] = Floats(_mm256_unpacklo_epi16(__m256i{}, load<__m256i>(x)));
    two[1] = Floats(_mm256_unpackhi_epi16(__m256i{}, load<__m256i>(x)));
  }
  static Floats from_float16(const void* x) { return _mm256_cvtph_ps(load<__m128i>(x)); }
  static Halves to_float16(Floats y) { return Halves(_mm256_cvtps_ph(y, _MM_FROUND_TO_NEAREST_INT)); }
  static Halves narrow(Words y) {
    return Halves(
        _mm_packus_epi32(_mm256_castsi256_si128(__m256i(y)), _mm256_extracti128_si256(__m256i(y), 1)));
  }
  static Floats add_product(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Floats add_exact_product(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Floats add_integer_product(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Floats from_int16(const void* x) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(load<__m128i>(x)));
  }
  static Floats from_doubles(const double* x) {
    return _mm256_set_m128(_mm256_cvtpd_ps(load<__m256d>(x + 4)), _mm256_cvtpd_ps(load<__m256d>(x)));
  }
  static Doubles to_doubles(const float* x) { return _mm256_cvtps_pd(load<__m128>(x)); }
  static Words look_up(const uint8_t* table, Words x) {
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(x)));
  }
  static Shorts multiply_pairs(Words a, Words b) {
    return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
  }
  static Words add_halves(Shorts x) { return Words(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1))); }
  static Words multiply_halves(Words a, Words b) { return Words(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
  static Words in_both_halves(const uint8_t* x) {
    return look_up(x, Words{0, 2, 4, 6, 8, 10, 12, 14} * 0x01010101u + 0x01000100u);
  }
  static Words lower_twice(Words x) {
    return Words(_mm256_shuffle_epi8(__m256i(x),
                                     __m256i(Words{0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101u + 0x01000100u)));
  }
  static void keep_in_order(Shorts& x) { asm("" : "+v"(x)); }
  static Ints round(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }
  static void store_bytes(int8_t* to, const Ints (&q)[4], bool unpacked) {
    const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(q[0]), __m256i(q[1])),
                                              _mm256_packs_epi32(__m256i(q[2]), __m256i(q[3])));
    const Ints order = unpacked ? Ints{0, 1, 4, 5, 2, 3, 6, 7} : Ints{0, 4, 1, 5, 2, 6, 3, 7};
    store(to, _mm256_permutevar8x32_epi32(packed, __m256i(order)));
  }
  static void store_past_cache(void* to, Words y) {
    _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(y));
  }
  static void store_past_cache(void* to, Halves y) {
    _mm_stream_si128(static_cast<__m128i*>(to), __m128i(y));
  }
  static void fence() { _mm_sfence(); }

  static Words sum_bytes(Words x) { return Words(_mm256_sad_epu8(__m256i(x), __m256i{})); }
  static Shorts add_pairs(Shorts x) { return Shorts(_mm256_maddubs_epi16(_mm256_set1_epi8(1), __m256i(x))); }
  static uint32_t nonzero_words(Words x) { return uint32_t(_mm256_movemask_ps(__m256(x == 0))) ^ 0xFF; }
};

struct Avx2 : Spilling<Ymm> {
  static constexpr Limits kLimits = kAvx2Limits;
};

// AVX-VNNI, which is VNNI on 256 bits without AVX-512: the E-core Xeon 6, and Alder Lake onwards.
struct AvxVnni : Verbatim<Ymm> {
  using Words = V::Words;
  static constexpr Limits kLimits = kAvxVnniLimits;
  static constexpr bool kHasVnni = true;

  // Without {vex} the assembler chooses the AVX-512 encoding.
  static IG_INLINE Words accumulate(Words sums, Words weights, Words x) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(x));
    return sums;
  }
  static IG_INLINE Words accumulate_halves(Words sums, Words a, Words b) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
  }
};

}  // namespace
}  // namespace intelgemm
