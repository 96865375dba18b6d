// Turns loop indices and run-time choices into compile-time constants.
#pragma once

#include <utility>

#include "base/sizes.h"
#include "kernels/kernels.h"

// A sanitizer instruments every copy of a loop, which takes minutes. So its build neither forces inlining
// nor has a copy for each prefetch hint, which it could not check anyway.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define IG_LAMBDA
#define IG_HINT(hint) Hint::l1
#else
#define IG_LAMBDA __attribute__((always_inline))
#define IG_HINT(hint) hint
#endif
#define IG_INLINE inline IG_LAMBDA

namespace intelgemm {
namespace {

template <auto Value>
struct Constant {
  static constexpr auto value = Value;
  constexpr operator decltype(Value)() const { return Value; }
};

template <class Indices>
struct Unrolled;

template <int... Indices>
struct Unrolled<std::integer_sequence<int, Indices...>> {
  template <class Body>
  IG_INLINE void operator()([[maybe_unused]] Body&& body) const {
    (body(Constant<Indices>{}), ...);
  }
};

// unroll<N>(body) calls `body` with the constants 0 to N - 1. Constant indices keep arrays of accumulators in
// registers, which a loop does not guarantee.
//
// Two habits keep the build short. Let `body` take an `int`, unless it needs the index in a template: an
// `auto` is compiled once for each index. And wrap a large body in few forced inlines: each optimizes it
// again.
template <int Count>
constexpr Unrolled<std::make_integer_sequence<int, Count>> unroll{};

// Calls `body` with the one of Options that equals `value`, as a compile-time constant.
template <auto... Options, class T, class Body>
IG_INLINE void specialize(T value, Body&& body) {
  (void)((value == Options && (body(Constant<Options>{}), true)) || ...);
}

template <class Body>
IG_INLINE void specialize(Dtype dtype, Body&& body) {
  specialize<Dtype::bfloat16, Dtype::float32, Dtype::float16>(dtype, body);
}

template <class Body>
IG_INLINE void specialize(Hint hint, Body&& body) {
  specialize<Hint::none, Hint::l1, Hint::l2, Hint::nta, Hint::both>(
      hint, [&]([[maybe_unused]] auto known) IG_LAMBDA { body(Constant<IG_HINT(known.value)>{}); });
}

}  // namespace
}  // namespace intelgemm
