// Prepares the heads of queries, keys and values for attend.h. kernels.h says what each function does.
#pragma once

#include "kernels/quantize.h"
#include "kernels/rotate.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

constexpr int kPlaneShift = 7;  // a second plane's step is 2^-7 of the first's

template <class V>
void turn(float* __restrict x, const float* __restrict turns, int pairs) {
  for (int i = 0; i < pairs; ++i) {
    const float first = x[i], second = x[i + pairs];
    x[i] = first * turns[i] - second * turns[i + pairs];
    x[i + pairs] = second * turns[i] + first * turns[i + pairs];
  }
}

template <class V>
float quantize_head(float* x, int size, int planes, int8_t* q) {
  const int room = (size + kLine - 1) / kLine * kLine;
  rotate<V, false>(x, size);
  const float top = amax<V>(x, Dtype::float32, size);
  if (!(top >= 0x1p-110f && top < __builtin_inff())) {
    __builtin_memset(q, 0, size_t(planes * room));
    return top - top;  // 0 or NaN
  }
  // The scale is rounded up to a bfloat16, so that no value exceeds 127.
  const float least_scale = top / 127.0f;
  const uint32_t bits = (load<uint32_t>(&least_scale) + 0xFFFFu) & 0xFFFF0000u;
  const float scale = load<float>(&bits);
  const float factor = float(1 << (planes - 1) * kPlaneShift) / scale;
  for (int at = 0; at < room; at += V::kBytes) {
    typename V::Ints first[4], second[4];
    unroll<4>([&](int i) IG_LAMBDA {
      const auto whole = V::round(load<typename V::Floats>(x + at + i * V::kLanes) * factor);
      first[i] = planes == 1 ? whole : (whole + (1 << kPlaneShift) / 2) >> kPlaneShift;
      second[i] = whole - first[i] * (1 << kPlaneShift);
    });
    V::store_bytes(q + at, first, false);
    if (planes == 2) V::store_bytes(q + room + at, second, false);
  }
  return scale;
}

struct AcrossQuads {  // it transposes each 4 x 4 bytes
  static constexpr int of(int lane) { return lane / 16 * 16 + lane % 4 * 4 + lane % 16 / 4; }
};

// Each 16 bytes are four keys' quads of channels, and become those channels' quads of keys.
template <class V>
void keys_to_values(const uint8_t* keys, int size, uint8_t* values) {
  typedef int8_t Bytes __attribute__((vector_size(V::kBytes)));
  constexpr int kPiece = 16, kPieces = V::kBytes / kPiece, kValuePanelBytes = kBlockKeys * kPanelWidth;
  for (int panel = 0; panel < kBlockKeys / kPanelWidth; ++panel, values += 4 * kLine) {
    for (uint8_t* to = values; to < values + size * kBlockKeys; to += kValuePanelBytes) {
      unroll<4 * kLine / V::kBytes>([&](auto i) IG_LAMBDA {
        const Bytes turned = permuted<AcrossQuads>(load<Bytes>(keys + i * V::kBytes)) ^ int8_t(-128);
        unroll<kPieces>([&](auto part) IG_LAMBDA {
          constexpr int kIndex = i.value * kPieces + part.value;
          __builtin_memcpy(to + kIndex % 4 * kLine + kIndex / 4 * kPiece,
                           reinterpret_cast<const char*>(&turned) + part * kPiece, kPiece);
        });
      });
      keys += 4 * kLine;
    }
  }
}

}  // namespace
}  // namespace intelgemm
