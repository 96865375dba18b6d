// Attention over float16 keys and values, at any vector width.
//
// A float16 has 11 significant bits, and queries and softmax weights are rounded to 13. So every product is
// exact in float32, and a fused multiply-add gives the same bits as a multiply and an add. Each sum runs down
// one lane, in order, so the width of the vectors does not matter either. Scores are in powers of two.
#pragma once

#include "kernels/gate.h"
#include "kernels/norm.h"

namespace intelgemm {
namespace {

constexpr float kLowestScore = -0x1.fffffep127f;

template <class V>
INTELGEMM_INLINE typename V::Floats to_13_bits(typename V::Floats x) {
  return typename V::Floats((typename V::Words(x) + 0x400u) & 0xFFFFF800u);
}

// 2^x for x <= 0, to 13 bits. Below 2^-60 it is zero, so that no product with a value is denormal.
template <class V>
INTELGEMM_INLINE typename V::Floats weight_of(typename V::Floats x) {
  using Floats = typename V::Floats;
  constexpr float kPowerOfTwo[] = {9.58285304e-3f, 5.59064247e-2f, 0.240240986f, 0.693124193f, 1.0f};
  const Floats shifted = x + 0x1.8p23f;  // its low bits are now the nearest integer
  const Floats fraction = to_13_bits<V>(polynomial(x - (shifted - 0x1.8p23f), kPowerOfTwo));
  const Floats power = Floats((typename V::Words(shifted) + 127u) << 23);
  return x < -60.0f ? Floats{} : fraction * power;
}

template <class V>
void turn(float* __restrict x, const float* __restrict turns, int pairs) {
  for (int i = 0; i < pairs; ++i) {
    const float first = x[i], second = x[i + pairs];
    x[i] = first * turns[i] - second * turns[i + pairs];
    x[i + pairs] = second * turns[i] + first * turns[i + pairs];
  }
}

// Outside these bounds a product with a key could be rounded, so the value becomes zero or NaN.
template <class V>
void prepare_query(float* x, int count, float scale) {
  using Floats = typename V::Floats;
  for (int at = 0; at < count; at += V::kLanes) {
    const Floats scaled = load<Floats>(x + at) * scale, size = scaled < 0.0f ? -scaled : scaled;
    const Floats rounded = size < 0x1p-80f ? Floats{} : to_13_bits<V>(scaled);
    store(x + at, size < 0x1p80f ? rounded : Floats{} + __builtin_nanf(""));
  }
}

template <class V>
bool to_halves(const float* x, int count, uint16_t* out) {
  typename V::Ints too_large = {};
  for (int at = 0; at < count; at += V::kLanes) {
    const auto values = load<typename V::Floats>(x + at);
    too_large |= ~((values < 0.0f ? -values : values) < 65520.0f);
    store(out + at, V::to_float16(values));
  }
  if (!V::any(too_large)) return true;
  __builtin_memset(out, 0, size_t(count) * sizeof(uint16_t));
  return false;
}

template <class V>
void clear(float* states, int count, int value_size) {
  const int size = value_size + kStateExtra;
  __builtin_memset(states, 0, size_t(count * size) * sizeof(float));
  for (int i = 0; i < count; ++i) states[i * size + value_size + kLineFloats] = kLowestScore;
}

// The next block is prefetched as four streams, evenly over all the arithmetic on this one.
struct BlockFetch {
  uintptr_t address;
  int64_t quarter, advance;
};

struct Product {
  const float* a;     // [rows][depth]
  const uint16_t* b;  // float16 [depth][columns]
  float* c;           // [rows][columns]
  int a_stride, columns, c_stride, depth;
  bool accumulate;
};

// c = a x b, for Rows rows and Width vectors of columns from `column` on.
template <class V, int Rows, int Width>
INTELGEMM_INLINE void multiply_halves(const Product& p, int column, BlockFetch& fetch) {
  using Floats = typename V::Floats;
  const int64_t a_stride = p.a_stride, b_stride = p.columns, c_stride = p.c_stride;
  const int64_t quarter = fetch.quarter, advance = fetch.advance * Width;
  uintptr_t ahead = fetch.address;
  float* const c = p.c + column;
  Floats sums[Rows][Width];
  unroll<Rows * Width>([&](auto i) INTELGEMM_LAMBDA {
    sums[i / Width][i % Width] =
        p.accumulate ? load<Floats>(c + i / Width * c_stride + i % Width * V::kLanes) : Floats{};
  });
  const uint16_t* b = p.b + column;
  auto step = [&](const float* a) INTELGEMM_LAMBDA {
    Floats wide[Width];
    unroll<Width>([&](auto i) INTELGEMM_LAMBDA { wide[i] = V::from_float16(b + i * V::kLanes); });
    unroll<Rows>([&](auto row) INTELGEMM_LAMBDA {
      const Floats factor = Floats(typename V::Words{} + load<uint32_t>(a + row * a_stride));
      unroll<Width>([&](auto i) INTELGEMM_LAMBDA {
        sums[row][i] = V::add_exact_product(factor, wide[i], sums[row][i]);
      });
    });
    b += b_stride;
  };
  const float* a = p.a;
  for (const float* const end = a + p.depth / 2 * 2; a != end; a += 2, ahead += uintptr_t(advance)) {
    unroll<2>([&](auto i) INTELGEMM_LAMBDA {
      prefetch<Hint::l2>(ahead + uintptr_t(2 * i * quarter));
      prefetch<Hint::l2>(ahead + uintptr_t((2 * i + 1) * quarter));
      step(a + i);
    });
  }
  if (p.depth % 2) step(a);
  fetch.address = ahead;
  unroll<Rows * Width>([&](auto i) INTELGEMM_LAMBDA {
    store(c + i / Width * c_stride + i % Width * V::kLanes, sums[i / Width][i % Width]);
  });
}

template <class V, int Rows>
void multiply_halves(const Product& p, BlockFetch& fetch) {
  constexpr int kWidth = V::kBytes == kLine || Rows <= 2 ? 4 : 2;
  int column = 0;
  for (; column + kWidth * V::kLanes <= p.columns; column += kWidth * V::kLanes)
    multiply_halves<V, Rows, kWidth>(p, column, fetch);
  for (; column < p.columns; column += kLineFloats)
    multiply_halves<V, Rows, kLineFloats / V::kLanes>(p, column, fetch);
}

template <class V>
INTELGEMM_INLINE float largest_lane(typename V::Floats x) {
  float lanes[V::kLanes];
  store(lanes, x);
  for (int half = V::kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] = lanes[i + half] > lanes[i] ? lanes[i + half] : lanes[i];
  }
  return lanes[0];
}

// Turns a query's scores into weights. It sees the keys [begin, end) of the block.
template <class V>
INTELGEMM_INLINE void weigh(float* scores, int begin, int end, float* state, int value_size) {
  using Floats = typename V::Floats;
  for (int key = 0; key < smaller(begin, kBlockKeys); ++key) scores[key] = -__builtin_inff();
  for (int key = end < 0 ? 0 : end; key < kBlockKeys; ++key) scores[key] = -__builtin_inff();
  float* const totals = state + value_size;
  float& top = totals[kLineFloats];
  Floats best = Floats{} + top;
  for (int at = 0; at < kBlockKeys; at += V::kLanes) {
    const Floats some = load<Floats>(scores + at);
    best = some > best ? some : best;
  }
  if (V::any(best > top)) {
    const float higher = largest_lane<V>(best);
    const Floats factor = weight_of<V>(Floats{} + (top - higher));
    for (int at = 0; at < value_size + kLineFloats; at += V::kLanes)
      store(state + at, load<Floats>(state + at) * factor);
    top = higher;
  }
  const float highest = top;
  for (int part = 0; part < kLineFloats; part += V::kLanes) {
    Floats total = load<Floats>(totals + part);
    for (int at = part; at < kBlockKeys; at += kLineFloats) {
      const Floats weights = weight_of<V>(load<Floats>(scores + at) - highest);
      store(scores + at, weights);
      total += weights;
    }
    store(totals + part, total);
  }
}

// A hidden key has a weight of zero, and stored values are finite. So a query's result does not depend on
// the queries that it runs with.
template <class V>
void attend(const Attend& a) {
  constexpr int kMaxRows = V::kBytes > 16 ? 6 : 2;
  const int passes = int(ceil_div(a.count, kMaxRows)), state_size = a.value_size + kStateExtra;
  const int64_t vectors = int64_t(passes) * (a.key_size + a.value_size) * kBlockKeys / V::kLanes;
  BlockFetch fetch{uintptr_t(a.next), a.next_bytes / 4, ceil_div(a.next_bytes / 2, vectors)};
  alignas(kLine) float scores[kMaxRows][kBlockKeys];
  for (int pass = 0, first = 0, rows; pass < passes; ++pass, first += rows) {
    rows = a.count / passes + (pass < a.count % passes);
    const int keys = smaller(a.positions[first + rows - 1] + 1 - a.first_key, kBlockKeys);
    if (keys <= 0) continue;
    float* const states = a.states + first * state_size;
    void (*multiply)(const Product&, BlockFetch&) = nullptr;
    unroll<kMaxRows>([&](auto i) {
      if (i + 1 == rows) multiply = multiply_halves<V, i.value + 1>;
    });
    multiply({a.queries + first * a.key_size, a.keys, scores[0], a.key_size, kBlockKeys, kBlockKeys,
              a.key_size, false},
             fetch);
    for (int row = 0; row < rows; ++row) {
      const int end = a.positions[first + row] + 1 - a.first_key;
      weigh<V>(scores[row], end - a.window, end, states + row * state_size, a.value_size);
    }
    multiply({scores[0], a.values, states, kBlockKeys, a.value_size, state_size, keys, true}, fetch);
  }
}

template <class V>
void merge(const float* states, int count, int value_size, float* totals) {
  using Floats = typename V::Floats;
  const int sums = value_size + kLineFloats;
  for (int i = 0; i < count; ++i, states += sums + kLineFloats, totals += sums + kLineFloats) {
    const float top = states[sums] > totals[sums] ? states[sums] : totals[sums];
    const Floats of_state = weight_of<V>(Floats{} + (states[sums] - top));
    const Floats of_total = weight_of<V>(Floats{} + (totals[sums] - top));
    for (int at = 0; at < sums; at += V::kLanes)
      store(totals + at, load<Floats>(totals + at) * of_total + load<Floats>(states + at) * of_state);
    totals[sums] = top;
  }
}

template <class V>
void conclude(const float* __restrict state, int value_size, int count, float* __restrict out) {
  const float factor = 1.0f / sum_by_halves<kLineFloats>(state + value_size);
  for (int i = 0; i < count; ++i) out[i] = state[i] * factor;
}

}  // namespace
}  // namespace intelgemm
