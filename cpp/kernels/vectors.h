// Building blocks for code that is written once and compiled at every vector width.
//
// A family describes its vectors with a struct V that derives from Vectors<bytes> and adds:
//   from_bfloat16, from_float16   load and widen kLanes values
//   unpack_bfloat16               twice as many, in an order that store_bytes can undo
//   to_float16, narrow            a vector's float16 bits; the low halves of its lanes
//   round, store_bytes            to nearest even; four vectors of those as int8
//   sum_bytes                     lanes that add up to the sum of the unsigned bytes
//   nonzero_words                 a bit for each lane that is not zero
//   add_product                   a * b + c with one rounding
//   add_exact_product             a * b + c, fused or not, for products that need no rounding
//   add_integer_product           a * b + c with one rounding, for integers whose result is below 2^53
//   from_int16, from_doubles      load kLanes values as floats
//   to_doubles                    load half as many floats as doubles
//   look_up                       each byte's entry in a table of 16
//   multiply_pairs, add_halves    unsigned times signed bytes, each two added into an int16; those into int32
//   multiply_halves               int16 times int16, each two added into an int32
//   add_pairs                     each two signed bytes added into an int16
//   in_both_halves                load kLanes int16, each into both halves of a word
//   lower_twice                   each word's lower half, in both halves
//   keep_in_order                 stops the optimizer from reordering a sum, and running out of registers
//   store_past_cache, fence       a store that bypasses the cache, and its fence
#pragma once

#include "base/sizes.h"
#include "kernels/kernels.h"
#include "kernels/unroll.h"

namespace intelgemm {
namespace {

template <int Size>
struct Vectors {
  static constexpr int kBytes = Size, kLanes = Size / 4;
  typedef float Floats __attribute__((vector_size(Size)));
  typedef double Doubles __attribute__((vector_size(Size)));
  typedef int32_t Ints __attribute__((vector_size(Size)));
  typedef uint32_t Words __attribute__((vector_size(Size)));
  typedef int16_t Shorts __attribute__((vector_size(Size)));
  typedef int8_t Bytes __attribute__((vector_size(Size)));
  typedef uint16_t Halves __attribute__((vector_size(Size / 2)));
};

template <class T>
constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

// Subtracting zero changes no value, so this is a plain broadcast. Adding it would lose the sign of -0.
template <class Floats>
IG_INLINE Floats in_all_lanes(float x) {
  return x - Floats{};
}

// Hides where an address came from, or the optimizer keeps a register for each sum that uses it.
template <class T>
IG_INLINE T opaque(T address) {
  asm("" : "+r"(address));
  return address;
}

template <class Vector>
IG_INLINE uint32_t sum_of_lanes(Vector v) {
  uint32_t sum = 0;
  for (size_t i = 0; i < sizeof v / sizeof v[0]; ++i) sum += uint32_t(v[i]);
  return sum;
}

// Lane i of the result is lane Source::of(i).
template <class Source, class Vector, int... Lanes>
IG_INLINE Vector permuted(Vector v) {
  if constexpr (sizeof...(Lanes) < sizeof v / sizeof v[0]) {
    return permuted<Source, Vector, Lanes..., int(sizeof...(Lanes))>(v);
  } else {
#if defined(__clang__)
    return __builtin_shufflevector(v, v, Source::of(Lanes)...);
#else
    return __builtin_shuffle(v, decltype(v < v){Source::of(Lanes)...});
#endif
  }
}

template <int Apart>
struct Partner {
  static constexpr int of(int lane) { return lane ^ Apart; }
};

// Each lane changes places with the one that is `Apart` away.
template <int Apart, class Vector>
IG_INLINE Vector swapped(Vector v) {
  return permuted<Partner<Apart>>(v);
}

// Takes an integer because the address may lie outside any allocation.
template <Hint H>
IG_INLINE void prefetch([[maybe_unused]] uintptr_t address) {
  if constexpr (H == Hint::both) {
    prefetch<Hint::l1>(address);
    prefetch<Hint::l2>(address + kFarAhead);
  } else if constexpr (H != Hint::none) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, H == Hint::l1 ? 3 : H == Hint::l2 ? 2 : 0);
  }
}

}  // namespace
}  // namespace intelgemm
