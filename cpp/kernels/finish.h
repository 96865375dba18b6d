// From sums to outputs, at any vector width. The order of operations here is part of the interface.
#pragma once

#include <type_traits>

#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// The room of one sum with exact groups, which Dot describes.
struct LowAndHigh {
  int32_t words[2];
};

// low + 256 * high, rounded once. Each of the two floats that are added is exact.
template <class V>
IG_INLINE typename V::Floats joined(typename V::Words low, typename V::Words high) {
  using Ints = typename V::Ints;
  using Floats = typename V::Floats;
  const Ints upper = Ints(high + typename V::Words(Ints(low) >> 8));
  const Ints bottom = (upper & 0xFFFF) << 8 | (Ints(low) & 0xFF);
  return __builtin_convertvector(upper >> 16, Floats) * 0x1p24f + __builtin_convertvector(bottom, Floats);
}

// Rounds once and stores the first `count` lanes.
template <class V, Dtype D>
IG_INLINE void store_floats(uint8_t* to, typename V::Floats y, int count, bool bypass_cache) {
  using Words = typename V::Words;
  // One NaN for all, since its sign and payload differ between CPUs.
  Words bits = y == y ? Words(y) : Words{} + 0x7FC00000u;
  auto put = [&](auto value) IG_LAMBDA {
    if (__builtin_expect(count < V::kLanes, 0)) {
      auto spilled = value;
      __builtin_memcpy(to, &spilled, size_t(count) * size_of(D));
    } else if (bypass_cache) {
      V::store_past_cache(to, value);
    } else {
      store(to, value);
    }
  };
  if constexpr (D == Dtype::float32) put(bits);
  if constexpr (D == Dtype::float16) put(V::to_float16(typename V::Floats(bits)));
  // In integers, because VCVTNEPS2BF16 would flush denormals.
  if constexpr (D == Dtype::bfloat16) put(V::narrow((bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16));
}

// Whole is the common case of no ragged panel and plain stores, with no test in its inner loop.
template <class V, class Sum, Dtype D, int Planes, bool Whole>
void finish_as(const Finish& f) {
  using Floats = typename V::Floats;
  // Copied one by one: the stores below might alias them, and a wide copy would stall on fresh fields.
  const int rows = f.rows, panels = f.panels, last_width = f.last_width;
  const int64_t panel_step = f.panel_step, out_step = f.out_step;
  const bool has_bias = f.has_bias, bypass_cache = !Whole && f.bypass_cache;
  const bool adds = D == Dtype::float32 && f.adds;
  for (int row = 0; row < rows; ++row) {
    const RowScale row_scale = f.row_scales[row];
    const Sum* sums = reinterpret_cast<const Sum*>(f.sums) + row * Planes * kSumsStride;
    const uint8_t* trailer = f.trailer;
    uint8_t* out = f.out + row * f.out_stride;
    for (int left = panels; left > 0; --left, sums += kPanelWidth, trailer += panel_step, out += out_step) {
      const int width = Whole || left > 1 ? kPanelWidth : last_width;
      for (int at = 0; at < kPanelWidth && at < width; at += V::kLanes) {
        auto exact = [&](int plane) IG_LAMBDA {
          if constexpr (std::is_same_v<Sum, LowAndHigh>) {
            const int32_t* const low = reinterpret_cast<const int32_t*>(sums + plane * kSumsStride) + at;
            const auto offset = uint32_t(row_scale.offset[plane]);
            return joined<V>(load<typename V::Words>(low) + offset,
                             load<typename V::Words>(low + kPanelWidth) + offset);
          } else if constexpr (std::is_same_v<Sum, double>) {
            return V::from_doubles(sums + plane * kSumsStride + at);
          } else {
            auto sum = load<typename V::Words>(sums + plane * kSumsStride + at);
            return __builtin_convertvector(typename V::Ints(sum + uint32_t(row_scale.offset[plane])), Floats);
          }
        };
        Floats y = exact(0);
        if constexpr (Planes == 2) y += exact(1) * (1.0f / 254.0f);
        y = y * row_scale.scale * load<Floats>(trailer + 4 * at);
        if (has_bias) y += load<Floats>(trailer + kLine + 4 * at);
        if (adds) y += load<Floats>(out + 4 * at);
        store_floats<V, D>(out + at * size_of(D), y, width - at, bypass_cache);
      }
    }
  }
}

template <class V, class Sum>
void finish(const Finish& f) {
  specialize(f.dtype, [&](auto dtype) {
    specialize<1, 2>(f.planes, [&](auto planes) {
      const bool whole = f.last_width == kPanelWidth && !f.bypass_cache;
      if (whole) return finish_as<V, Sum, dtype.value, planes.value, true>(f);
      finish_as<V, Sum, dtype.value, planes.value, false>(f);
    });
  });
}

// `begin` is a multiple of 16, and each term is readable up to the next one after `end`.
template <class V>
void mix(const Term* terms, int count, int64_t begin, int64_t end, Dtype dtype, void* out) {
  specialize(dtype, [&](auto known) {
    for (int64_t at = begin; at < end; at += V::kLanes) {
      typename V::Floats y = {};
      for (int i = 0; i < count; ++i) y += load<typename V::Floats>(terms[i].values + at) * terms[i].weight;
      const int lanes = int(smaller<int64_t>(end - at, V::kLanes));
      store_floats<V, known.value>(static_cast<uint8_t*>(out) + at * size_of(known.value), y, lanes, false);
    }
  });
}

}  // namespace
}  // namespace intelgemm
