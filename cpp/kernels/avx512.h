// AVX-512BW, as on Skylake-SP, and the same with VNNI. The AMX family uses its vectors too.
#pragma once

// GCC 12's own headers trip these through _mm512_undefined_epi32 (GCC bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "kernels/int8/spill.h"
#include "kernels/int8/tile.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

struct Zmm : Vectors<64> {
  static Floats from_bfloat16(const void* x) {
    return Floats(Words(_mm512_cvtepu16_epi32(load<__m256i>(x))) << 16);
  }
  static void unpack_bfloat16(const void* x, Floats* two) {
    two[0] = Floats(_mm512_unpacklo_epi16(__m512i{}, load<__m512i>(x)));
    two[1] = Floats(_mm512_unpackhi_epi16(__m512i{}, load<__m512i>(x)));
  }
  static Floats from_float16(const void* x) { return _mm512_cvtph_ps(load<__m256i>(x)); }
  static Halves to_float16(Floats y) {
    return Halves(_mm512_maskz_cvtps_ph(0xFFFF, y, _MM_FROUND_TO_NEAREST_INT));
  }
  static Halves narrow(Words y) { return Halves(_mm512_cvtepi32_epi16(__m512i(y))); }
  static Floats add_product(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Floats add_exact_product(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Floats add_integer_product(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Floats from_int16(const void* x) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(load<__m256i>(x)));
  }
  static Floats from_doubles(const double* x) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(load<__m512d>(x))),
                              _mm512_cvtpd_ps(load<__m512d>(x + 8)), 1);
  }
  static Doubles to_doubles(const float* x) { return _mm512_cvtps_pd(load<__m256>(x)); }
  static Words look_up(const uint8_t* table, Words x) {
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(x)));
  }
  static Shorts multiply_pairs(Words a, Words b) {
    return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
  }
  static Words add_halves(Shorts x) { return Words(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1))); }
  static Words multiply_halves(Words a, Words b) { return Words(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
  static Words in_both_halves(const uint8_t* x) {
    return lower_twice(Words(_mm512_cvtepu16_epi32(load<__m256i>(x))));
  }
  static Words lower_twice(Words x) {
    const __m512i order = _mm512_set4_epi32(0x0D0C0D0C, 0x09080908, 0x05040504, 0x01000100);
    return Words(_mm512_shuffle_epi8(__m512i(x), order));
  }
  static void keep_in_order(Shorts& x) { asm("" : "+v"(x)); }
  static Ints round(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }
  static void store_bytes(int8_t* to, const Ints (&q)[4], bool unpacked) {
    const __m512i packed = _mm512_packs_epi16(_mm512_packs_epi32(__m512i(q[0]), __m512i(q[1])),
                                              _mm512_packs_epi32(__m512i(q[2]), __m512i(q[3])));
    const Ints order = unpacked ? Ints{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15}
                                : Ints{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    store(to, _mm512_permutexvar_epi32(__m512i(order), packed));
  }
  static void store_past_cache(void* to, Words y) {
    _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(y));
  }
  static void store_past_cache(void* to, Halves y) {
    _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(y));
  }
  static void fence() { _mm_sfence(); }

  static Words sum_bytes(Words x) { return Words(_mm512_sad_epu8(__m512i(x), __m512i{})); }
  static Shorts add_pairs(Shorts x) { return Shorts(_mm512_maddubs_epi16(_mm512_set1_epi8(1), __m512i(x))); }
  static uint32_t nonzero_words(Words x) { return _mm512_test_epi32_mask(__m512i(x), __m512i(x)); }
};

struct Avx512 : Spilling<Zmm> {
  static constexpr Limits kLimits = kAvx512Limits;
};

// With VNNI: Cascade Lake and Zen 4 onwards.
struct Vnni : Verbatim<Zmm> {
  using Words = V::Words;
  static constexpr Limits kLimits = kAvx512Limits;
  static constexpr bool kHasVnni = true;

  // In assembly, because GCC 12 wraps the intrinsic in two register moves.
  static IG_INLINE Words accumulate(Words sums, Words weights, Words x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
  static IG_INLINE Words accumulate_halves(Words sums, Words a, Words b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};

}  // namespace
}  // namespace intelgemm
