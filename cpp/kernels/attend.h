// Attention as exact integer products, at any vector width. Scores are in powers of two.
//
// Queries, keys and values are rotated and quantized, each head with a scale of its own. A block's keys are
// four panels of int8 weights, which the family's multiply takes with the queries as its rows. Each value's
// scale is folded into its softmax weight, and a query's 64 weights are quantized together. They are then the
// rows for the block's values. With two planes, all but the product of the two second planes is added.
//
// The floats between the two products run down lanes in a fixed order, so the vectors' width changes no bit.
#pragma once

#include "kernels/gate.h"
#include "kernels/heads.h"
#include "kernels/norm.h"
#include "kernels/rotate.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

constexpr float kLowestScore = -0x1.fffffep127f;
constexpr int kQueriesAtOnce = 2 * kAmxRows;

// 2^x for x <= 0. Below 2^-60 it is zero, so that its product with a scale is not denormal.
template <class V>
IG_INLINE typename V::Floats weight_of(typename V::Floats x) {
  using Floats = typename V::Floats;
  constexpr float kPowerOfTwo[] = {9.58285304e-3f, 5.59064247e-2f, 0.240240986f, 0.693124193f, 1.0f};
  const Floats shifted = x + 0x1.8p23f;  // its low bits are now the nearest integer
  const Floats fraction = polynomial(x - (shifted - 0x1.8p23f), kPowerOfTwo);
  const Floats power = Floats((typename V::Words(shifted) + 127u) << 23);
  return x < -60.0f ? Floats{} : fraction * power;
}

template <class V>
void clear(float* states, int count, int value_size) {
  const int size = value_size + kStateExtra;
  __builtin_memset(states, 0, size_t(count * size) * sizeof(float));
  for (int i = 0; i < count; ++i) states[i * size + value_size + kLineFloats] = kLowestScore;
}

// The largest lane, in every lane. There must be no NaN.
template <class Floats, int Apart = sizeof(Floats) / sizeof(float) / 2>
IG_INLINE Floats largest_lane(Floats x) {
  if constexpr (Apart == 0) {
    return x;
  } else {
    const Floats other = swapped<Apart>(x);
    return largest_lane<Floats, Apart / 2>(other > x ? other : x);
  }
}

// Up to kQueriesAtOnce queries against a block. `Scores` multiplies unsigned weights by signed rows, and
// `Values` signed weights by unsigned rows.
template <class V, int Planes, void (*Scores)(const Dot&), void (*Values)(const Dot&)>
class Attending {
  using Floats = typename V::Floats;
  using Words = typename V::Words;
  static constexpr int kVectors = kBlockKeys / V::kLanes;

 public:
  // A hidden key has a weight of zero. So a query's result does not depend on the queries that it runs with.
  IG_INLINE void run(const Attend& a, int first, int rows, bool prefetches) {
    for (int part = 0; part < a.parts; ++part) score(a, part, first, rows, prefetches);
    if (a.index_weights) return add_to_index(a.index_weights + first, rows, a.states);
    const int size = a.values.size, state_size = size + kStateExtra;
    float* const states = a.states + first * state_size;
    widen_scales(a.values);
    for (int row = 0; row < rows; ++row) {
      const int end = a.positions[first + row] + 1 - a.first_key;
      weigh(scores_[row], end - a.window, end, states + row * state_size, size);
    }
    for (int row = 0; row < rows; ++row) quantize_weights(row);
    for (int channel = 0; channel < size; channel += kSumsStride)
      add_values(a, channel, smaller(size - channel, kSumsStride), rows, states, prefetches && a.parts == 1);
  }

 private:
  // Multiplies the first planes, which `d` describes, into sums_[0]. With two planes, sums_[1] gets the
  // second rows times the first weights, plus the first rows times the second weights.
  template <void (*Multiply)(const Dot&)>
  IG_INLINE void multiply(Dot& d, const Attend& a, int size, bool prefetches) {
    d.fold = 1;
    d.are_adjacent = true;
    d.ahead = a.ahead;
    d.hint = prefetches ? Hint::l2 : Hint::none;
    d.sums = sums_[0][0];
    Multiply(d);
    if constexpr (Planes == 2) {
      Dot second = d;
      second.sums = sums_[1][0];
      second.x += d.x_stride / 2;
      second.hint = Hint::none;
      Multiply(second);
      d.weights += size * kBlockKeys;
      d.sums = second.sums;
      d.accumulate = true;
      Multiply(d);
    }
  }

  // A vector of a row's products, with its planes put together.
  IG_INLINE Floats sum_at(int row, int at, uint32_t offset = 0, uint32_t second_offset = 0) const {
    auto exact = [&](int plane, uint32_t more) IG_LAMBDA {
      return __builtin_convertvector(typename V::Ints(load<Words>(sums_[plane][row] + at) + more), Floats);
    };
    if constexpr (Planes == 1) return exact(0, offset);
    return V::add_exact_product(exact(Planes - 1, offset + second_offset),
                                Floats{} + 1.0f / (1 << kPlaneShift), exact(0, offset));
  }

  IG_INLINE void widen_scales(const Stored& stored) {
    unroll<kVectors>([&](int i) IG_LAMBDA { scales_[i] = V::from_bfloat16(stored.scales + i * V::kLanes); });
  }

  // Sets scores_ to the products with one part of the keys, or adds those of a later part.
  IG_INLINE void score(const Attend& a, int part, int first, int rows, bool prefetches) {
    const Stored& keys = a.keys[part];
    const Queries& queries = a.queries[part];
    Dot d{};
    d.weights = keys.bytes;
    d.panel_step = keys.size * kPanelWidth;
    d.panels = kBlockKeys / kPanelWidth;
    d.quads = keys.size / kQuadInputs;
    d.x_stride = Planes * queries.stride;
    d.x = queries.x + first * d.x_stride;
    d.x_lines = (keys.size + kLine - 1) / kLine;
    d.rows = rows;
    multiply<Scores>(d, a, keys.size, prefetches);
    widen_scales(keys);
    for (int row = 0; row < rows; ++row) {
      const RowScale query = queries.scales[first + row];
      unroll<kVectors>([&](int i) IG_LAMBDA {
        const Floats sum = sum_at(row, i * V::kLanes, uint32_t(query.offset[0]), uint32_t(query.offset[1]));
        const Floats some = sum * query.scale * scales_[i];
        float* const to = scores_[row] + i * V::kLanes;
        store(to, part == 0 ? some : some + load<Floats>(to));
      });
    }
  }

  IG_INLINE void add_to_index(const float* weights, int rows, float* sums) const {
    for (int row = 0; row < rows; ++row) {
      for (int at = 0; at < kBlockKeys; at += V::kLanes) {
        const Floats some = load<Floats>(scores_[row] + at);
        store(sums + at, load<Floats>(sums + at) + (some > 0.0f ? some : Floats{}) * weights[row]);
      }
    }
  }

  // Turns a query's scores into weights times the values' scales. It sees the keys [begin, end) of the block.
  IG_INLINE void weigh(float* scores, int begin, int end, float* state, int value_size) const {
    for (int key = 0; key < smaller(begin, kBlockKeys); ++key) scores[key] = -__builtin_inff();
    for (int key = end < 0 ? 0 : end; key < kBlockKeys; ++key) scores[key] = -__builtin_inff();
    float* const totals = state + value_size;
    Floats top = Floats{} + totals[kLineFloats], best = top;
    unroll<kVectors>([&](int i) IG_LAMBDA {
      const Floats some = load<Floats>(scores + i * V::kLanes);
      best = some > best ? some : best;
    });
    if (V::any(best > top)) {
      best = largest_lane(best);
      if (top[0] != kLowestScore) {  // or else the state is zero
        const Floats factor = weight_of<V>(top - best);
        for (int at = 0; at < value_size + kLineFloats; at += V::kLanes)
          store(state + at, load<Floats>(state + at) * factor);
      }
      top = best;
      totals[kLineFloats] = best[0];
    }
    for (int part = 0; part < kLineFloats; part += V::kLanes) {
      Floats total = load<Floats>(totals + part);
      for (int at = part; at < kBlockKeys; at += kLineFloats) {
        const Floats weights = weight_of<V>(load<Floats>(scores + at) - top);
        const Floats scaled = weights * scales_[at / V::kLanes];
        total += weights;  // this keeps a NaN. The next line drops it, and that of an unwritten scale
        store(scores + at, scaled > 0.0f ? scaled : Floats{});
      }
      store(totals + part, total);
    }
  }

  // The heaviest two neighbours add up to 255. So no pair of products saturates, even without VNNI.
  IG_INLINE void quantize_weights(int row) {
    const float* const weights = scores_[row];
    Floats heaviest = Floats{} + 0x1p-100f;
    unroll<kVectors>([&](int i) IG_LAMBDA {
      const Floats some = load<Floats>(weights + i * V::kLanes), pairs = some + swapped<1>(some);
      heaviest = pairs > heaviest ? pairs : heaviest;
    });
    heaviest = largest_lane(heaviest);
    steps_[row] = heaviest[0] * (1.0f / 255);
    const Floats factor = Floats{} + float(255 << (Planes - 1) * kPlaneShift) / heaviest[0];
    for (int at = 0; at < kBlockKeys; at += V::kBytes) {
      typename V::Ints planes[2][4];
      unroll<4>([&](int i) IG_LAMBDA {
        const auto whole = V::round(load<Floats>(weights + at + i * V::kLanes) * factor);
        planes[0][i] = (whole >> (Planes - 1) * kPlaneShift) - 128;  // since store_bytes is signed
        planes[1][i] = whole & ((1 << kPlaneShift) - 1);
      });
      unroll<Planes>([&](int plane)
                         IG_LAMBDA { V::store_bytes(weights_[row][plane] + at, planes[plane], false); });
      store(weights_[row][0] + at, load<Words>(weights_[row][0] + at) ^ 0x80808080u);
    }
  }

  // Adds the weighted values of `count` channels to the states.
  IG_INLINE void add_values(const Attend& a, int channel, int count, int rows, float* states,
                            bool prefetches) {
    Dot d{};
    d.weights = a.values.bytes + channel * kBlockKeys;
    d.panel_step = kBlockKeys * kPanelWidth;
    d.panels = count / kPanelWidth;
    d.quads = kBlockKeys / kQuadInputs;
    d.x = reinterpret_cast<const uint8_t*>(weights_);
    d.x_stride = sizeof weights_[0];
    d.rows = rows;
    multiply<Values>(d, a, a.values.size, prefetches);
    const int state_size = a.values.size + kStateExtra;
    for (int row = 0; row < rows; ++row) {
      float* const sums = states + row * state_size + channel;
      const float step = steps_[row];
      auto add = [&](int at)
                     IG_LAMBDA { store(sums + at, load<Floats>(sums + at) + sum_at(row, at) * step); };
      if (count == kSumsStride) {
        unroll<kSumsStride / V::kLanes>([&](int i) IG_LAMBDA { add(i * V::kLanes); });
      } else {
        for (int at = 0; at < count; at += V::kLanes) add(at);
      }
    }
  }

  alignas(kLine) int32_t sums_[Planes][kQueriesAtOnce][kSumsStride];
  float scores_[kQueriesAtOnce][kBlockKeys];            // which `weigh` turns into weights
  int8_t weights_[kQueriesAtOnce][Planes][kBlockKeys];  // the same, quantized
  Floats scales_[kVectors];                             // of the keys, and later of the values
  float steps_[kQueriesAtOnce];                         // what 1 is worth in weights_
};

template <class V, void (*Scores)(const Dot&), void (*Values)(const Dot&)>
void attend(const Attend& a) {
  // The scales lie side by side. The multiplies prefetch the rest of the next block.
  unroll<4>([&](int i) IG_LAMBDA { prefetch<Hint::l2>(uintptr_t(a.scales) + a.ahead + i * kLine); });
  specialize<1, 2>(a.planes, [&](auto planes) {
    Attending<V, planes.value, Scores, Values> attending;
    bool prefetches = a.ahead != 0;
    for (int first = 0; first < a.count; first += kQueriesAtOnce) {
      const int rows = smaller(a.count - first, kQueriesAtOnce);
      if (a.positions[first + rows - 1] < a.first_key) continue;
      attending.run(a, first, rows, prefetches);
      prefetches = false;
    }
  });
}

template <class V>
void merge(const float* states, int count, int value_size, float* totals) {
  using Floats = typename V::Floats;
  const int sums = value_size + kLineFloats;  // the floats before the largest score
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
void conclude(float* __restrict state, int value_size, int count, float* __restrict out) {
  const float factor = 1.0f / sum_by_halves<kLineFloats>(state + value_size);
  rotate<V, true>(state, value_size);
  for (int i = 0; i < count; ++i) out[i] = state[i] * factor;
}

}  // namespace
}  // namespace intelgemm
