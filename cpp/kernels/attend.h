// Attention as exact integer products, at any vector width. Scores are in powers of two.
//
// Queries, keys and values are rotated and quantized, each head with a scale of its own. A block's keys are
// four panels of int8 weights, which the family's multiply takes with the queries as its rows. Each value's
// scale is folded into its softmax weight, and a query's 64 weights are quantized together. They are then the
// rows for the block's values. With two planes, all but the product of the two second planes is added.
//
// The floats between the two products run down lanes in a fixed order, so the vectors' width changes no bit.
//
// A *top* is the whole number nearest to the largest score. A block's weights are relative to its own top, so
// adding it to a state takes only exact powers of two. That gives the bits of summing it alone and merging.
#pragma once

#include "kernels/gate.h"
#include "kernels/heads.h"
#include "kernels/norm.h"
#include "kernels/rotate.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

constexpr float kLowestScore = -0x1.fffffep127f;
constexpr int kQueriesAtOnce = kAmxRows;
// A smaller weight counts as zero. With the least step, that keeps their product from being denormal.
constexpr float kLeastExponent = -60;
constexpr float kLeastHeaviest = 0x1p-57f;
constexpr float kRounder = 0x1.8p23f + 127;  // added to a float, it leaves a biased exponent in the low bits

// 2^x for a whole x <= 0.
template <class V>
IG_INLINE typename V::Floats power_of_two(typename V::Floats x) {
  using Floats = typename V::Floats;
  return x < kLeastExponent ? Floats{} : Floats(typename V::Words(x + kRounder) << 23);
}

// 2^x for x <= 0.5.
template <class V>
IG_INLINE typename V::Floats weight_of(typename V::Floats x) {
  using Floats = typename V::Floats;
  constexpr float kPowerOfTwo[] = {9.58285304e-3f, 5.59064247e-2f, 0.240240986f, 0.693124193f, 1.0f};
  const Floats rest = x - (x + kRounder - kRounder);
  Floats fraction = in_all_lanes<Floats>(kPowerOfTwo[0]);
  for (int i = 1; i < 5; ++i) fraction = V::add_product(fraction, rest, in_all_lanes<Floats>(kPowerOfTwo[i]));
  const Floats power = Floats(typename V::Words(x + kRounder) << 23);
  return x < kLeastExponent ? Floats{} : fraction * power;
}

template <class V>
void clear(float* states, int count, int value_size) {
  const int size = value_size + kStateExtra;
  __builtin_memset(states, 0, size_t(count * size) * sizeof(float));
  for (int i = 0; i < count; ++i) states[i * size + value_size + kLineFloats] = kLowestScore;
}

// `b` wins if either is NaN.
template <class Floats>
IG_INLINE Floats larger(Floats a, Floats b) {
  return a > b ? a : b;
}

template <class V>
IG_INLINE typename V::Ints lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<typename V::Ints>(kNumbers);
}

// Lane i of the result is the largest lane of rows[i]. There must be no NaN.
template <class V, int Count = V::kLanes>
IG_INLINE typename V::Floats largest_of_each(const typename V::Floats* rows) {
  if constexpr (Count == 1) {
    return rows[0];
  } else {
    constexpr int kApart = Count / 2;
    const auto is_upper = (lane_numbers<V>() & kApart) != 0;
    const auto lower = largest_of_each<V, kApart>(rows);
    const auto upper = largest_of_each<V, kApart>(rows + kApart);
    return larger(is_upper ? upper : lower, swapped<kApart>(is_upper ? lower : upper));
  }
}

// The queries of an Attend against its block. `Scores` multiplies unsigned weights by signed rows, and
// `Values` signed weights by unsigned rows.
//
// It takes the queries in *groups*. Each multiply is issued before the vector work on the one before it, so
// that tiles can run beside that.
template <class V, int Planes, void (*Scores)(const Dot&), void (*Values)(const Dot&)>
class Attending {
  using Floats = typename V::Floats;
  using Words = typename V::Words;
  using Sums = int32_t[Planes][kQueriesAtOnce][kSumsStride];
  static constexpr int kVectors = kBlockKeys / V::kLanes;

 public:
  explicit Attending(const Attend& a) : a_(a), state_size_(a.values.size + kStateExtra) {}

  // A hidden key has a weight of zero. So a query's result does not depend on the queries that it runs with.
  IG_INLINE void run() {
    int first = 0;
    while (first < a_.count && a_.positions[first + rows_from(first) - 1] < a_.first_key)
      first += kQueriesAtOnce;
    if (first >= a_.count) return;
    for (int part = 0; part < a_.parts; ++part) widen_scales(a_.keys[part], key_scales_[part]);
    if (!a_.index_weights) widen_scales(a_.values, value_scales_);
    bool prefetches = a_.ahead != 0;
    multiply_keys(first, prefetches);
    for (; first < a_.count; first += kQueriesAtOnce) {
      const int rows = rows_from(first);
      for (int row = 0; row < rows; ++row) score(first, row);
      if (first + rows < a_.count) multiply_keys(first + rows, /*prefetches=*/false);
      if (a_.index_weights) {
        add_to_index(a_.index_weights + first, rows);
        continue;
      }
      float* const states = a_.states + first * state_size_;
      find_tops(rows, states);
      for (int row = 0; row < rows; ++row) weigh(row, states + row * state_size_);
      find_steps(rows);
      for (int row = 0; row < rows; ++row) quantize_weights(row);
      add_values(rows, states, prefetches && a_.parts == 1);
      prefetches = false;
    }
  }

 private:
  IG_INLINE int rows_from(int first) const { return smaller(a_.count - first, kQueriesAtOnce); }

  static IG_INLINE void widen_scales(const Stored& stored, Floats* to) {
    unroll<kVectors>([&](int i) IG_LAMBDA { to[i] = V::from_bfloat16(stored.scales + i * V::kLanes); });
  }

  // Multiplies the first planes, which `d` describes, into sums[0]. With two planes, sums[1] gets the second
  // rows times the first weights, plus the first rows times the second weights.
  template <void (*Multiply)(const Dot&)>
  IG_INLINE void multiply(Dot& d, int size, bool prefetches, Sums& sums) const {
    d.fold = 1;
    d.are_adjacent = true;
    d.ahead = a_.ahead;
    d.hint = prefetches ? Hint::l2 : Hint::none;
    d.sums = sums[0][0];
    Multiply(d);
    if constexpr (Planes == 2) {
      Dot second = d;
      second.sums = sums[1][0];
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
  static IG_INLINE Floats sum_at(const Sums& sums, int row, int at, uint32_t offset = 0,
                                 uint32_t second_offset = 0) {
    auto exact = [&](int plane, uint32_t more) IG_LAMBDA {
      return __builtin_convertvector(typename V::Ints(load<Words>(sums[plane][row] + at) + more), Floats);
    };
    if constexpr (Planes == 1) return exact(0, offset);
    return V::add_exact_product(exact(Planes - 1, offset + second_offset),
                                Floats{} + 1.0f / (1 << kPlaneShift), exact(0, offset));
  }

  void multiply_keys(int first, bool prefetches) {
    for (int part = 0; part < a_.parts; ++part) {
      const Stored& keys = a_.keys[part];
      Dot d{};
      d.weights = keys.bytes;
      d.panel_step = keys.size * kPanelWidth;
      d.panels = kBlockKeys / kPanelWidth;
      d.quads = keys.size / kQuadInputs;
      d.x_stride = Planes * a_.queries[part].stride;
      d.x = a_.queries[part].x + first * d.x_stride;
      d.x_lines = (keys.size + kLine - 1) / kLine;
      d.rows = rows_from(first);
      multiply<Scores>(d, keys.size, prefetches, key_sums_[part]);
    }
  }

  // Sets the row's scores, and its largest of each lane. The keys that it does not see get minus infinity.
  IG_INLINE void score(int first, int row) {
    Floats scores[kVectors] = {};
    auto take_part = [&](int part) IG_LAMBDA {
      const RowScale query = a_.queries[part].scales[first + row];
      unroll<kVectors>([&](int i) IG_LAMBDA {
        const auto offset = uint32_t(query.offset[0]), second_offset = uint32_t(query.offset[1]);
        const Floats sum = sum_at(key_sums_[part], row, i * V::kLanes, offset, second_offset) * query.scale;
        const Floats scales = key_scales_[part][i];
        scores[i] = part == 0 ? sum * scales : V::add_product(sum, scales, scores[i]);
      });
    };
    take_part(0);
    if (a_.parts > 1) take_part(1);

    const int end = a_.positions[first + row] + 1 - a_.first_key;
    const int begin = end - a_.window;
    if (begin > 0 || end < kBlockKeys) {
      unroll<kVectors>([&](int i) IG_LAMBDA {
        const auto keys = lane_numbers<V>() + i * V::kLanes;
        scores[i] = ((keys < begin) | (keys >= end)) ? in_all_lanes<Floats>(-__builtin_inff()) : scores[i];
      });
    }
    Floats best = in_all_lanes<Floats>(kLowestScore);
    unroll<kVectors>([&](int i) IG_LAMBDA {
      store(scores_[row] + i * V::kLanes, scores[i]);
      best = larger(scores[i], best);
    });
    largest_[row] = best;
  }

  IG_INLINE void add_to_index(const float* weights, int rows) const {
    for (int row = 0; row < rows; ++row) {
      for (int at = 0; at < kBlockKeys; at += V::kLanes) {
        const Floats positive = larger(load<Floats>(scores_[row] + at), Floats{});
        store(a_.states + at, load<Floats>(a_.states + at) + positive * weights[row]);
      }
    }
  }

  // Finds the block's top for each row, and the factors that bring it and the state to the higher top.
  IG_INLINE void find_tops(int rows, float* states) {
    float* const state_tops = states + a_.values.size + kLineFloats;
    for (int row = 0; row < rows; ++row) new_tops_[row] = state_tops[row * state_size_];
    for (int row = 0; row < rows; row += V::kLanes) {
      const Floats best = largest_of_each<V>(largest_ + row);
      const Floats magnitude = Floats(Words(best) & 0x7FFFFFFFu);
      const Floats top = magnitude < 0x1p21f ? best + kRounder - kRounder : best;
      const Floats old_top = load<Floats>(new_tops_ + row);
      const Floats new_top = larger(top, old_top);
      store(tops_ + row, top);
      store(new_tops_ + row, new_top);
      store(of_block_ + row, power_of_two<V>(top - new_top));
      store(of_state_ + row, power_of_two<V>(old_top - new_top));
    }
    for (int row = 0; row < rows; ++row) state_tops[row * state_size_] = new_tops_[row];
  }

  // Turns a row's scores into weights times the values' scales, and adds the weights to its state.
  IG_INLINE void weigh(int row, float* state) {
    constexpr int kParts = kLineFloats / V::kLanes;
    const int size = a_.values.size;
    const float of_state = of_state_[row];
    if (of_state != 1) {
      for (int at = 0; at < size + kLineFloats; at += V::kLanes)
        store(state + at, load<Floats>(state + at) * of_state);
    }
    const Floats top = in_all_lanes<Floats>(tops_[row]);
    Floats totals[kParts];
    Floats heaviest = in_all_lanes<Floats>(kLeastHeaviest);
    unroll<kVectors>([&](int i) IG_LAMBDA {
      float* const scores = scores_[row] + i * V::kLanes;
      const Floats weights = weight_of<V>(load<Floats>(scores) - top);
      // The total keeps a NaN. The next line drops it, and that of an unwritten scale.
      totals[i % kParts] = i < kParts ? weights : totals[i % kParts] + weights;
      const Floats scaled = larger(weights * value_scales_[i], Floats{});
      store(scores, scaled);
      heaviest = larger(scaled + swapped<1>(scaled), heaviest);
    });
    largest_[row] = heaviest;
    const Floats of_block = in_all_lanes<Floats>(of_block_[row]);
    unroll<kParts>([&](int i) IG_LAMBDA {
      float* const total = state + size + i * V::kLanes;
      store(total, V::add_exact_product(totals[i], of_block, load<Floats>(total)));
    });
  }

  // The heaviest two neighbours add up to 255. So no pair of products saturates, even without VNNI.
  IG_INLINE void find_steps(int rows) {
    for (int row = 0; row < rows; row += V::kLanes) {
      const Floats heaviest = largest_of_each<V>(largest_ + row);
      store(steps_ + row, heaviest * (1.0f / 255) * load<Floats>(of_block_ + row));
      store(factors_ + row, float(255 << (Planes - 1) * kPlaneShift) / heaviest);
    }
  }

  IG_INLINE void quantize_weights(int row) {
    const Floats factor = in_all_lanes<Floats>(factors_[row]);
    const Floats offset =
        in_all_lanes<Floats>(-(128 << (Planes - 1) * kPlaneShift));  // store_bytes is signed
    for (int at = 0; at < kBlockKeys; at += V::kBytes) {
      typename V::Ints planes[2][4];
      unroll<4>([&](int i) IG_LAMBDA {
        const Floats weights = load<Floats>(scores_[row] + at + i * V::kLanes);
        const auto whole = V::round(V::add_product(weights, factor, offset));
        planes[0][i] = whole >> (Planes - 1) * kPlaneShift;
        planes[1][i] = whole & ((1 << kPlaneShift) - 1);
      });
      unroll<Planes>([&](int plane)
                         IG_LAMBDA { V::store_bytes(weights_[row][plane] + at, planes[plane], false); });
      store(weights_[row][0] + at, load<Words>(weights_[row][0] + at) ^ 0x80808080u);
    }
  }

  // It takes a bundle of channels, from this one on.
  void multiply_values(int channel, int rows, bool prefetches) {
    Dot d{};
    d.weights = a_.values.bytes + channel * kBlockKeys;
    d.panel_step = kBlockKeys * kPanelWidth;
    d.panels = smaller(a_.values.size - channel, kSumsStride) / kPanelWidth;
    d.quads = kBlockKeys / kQuadInputs;
    d.x = reinterpret_cast<const uint8_t*>(weights_);
    d.x_stride = sizeof weights_[0];
    d.rows = rows;
    multiply<Values>(d, a_.values.size, prefetches, value_sums_[channel / kSumsStride % 2]);
  }

  // Adds the weighted values to the states.
  IG_INLINE void add_values(int rows, float* states, bool prefetches) {
    const int size = a_.values.size;
    multiply_values(0, rows, prefetches);
    for (int channel = 0; channel < size; channel += kSumsStride) {
      if (channel + kSumsStride < size) multiply_values(channel + kSumsStride, rows, prefetches);
      const Sums& products = value_sums_[channel / kSumsStride % 2];
      for (int row = 0; row < rows; ++row) {
        float* const sums = states + row * state_size_ + channel;
        const float step = steps_[row];
        auto add = [&](int at) IG_LAMBDA {
          store(sums + at, load<Floats>(sums + at) + sum_at(products, row, at) * step);
        };
        if (channel + kSumsStride <= size) {
          unroll<kSumsStride / V::kLanes>([&](int i) IG_LAMBDA { add(i * V::kLanes); });
        } else {
          for (int at = 0; at < size - channel; at += V::kLanes) add(at);
        }
      }
    }
  }

  const Attend& a_;
  const int state_size_;
  alignas(kLine) Sums key_sums_[2];                     // for each part
  Sums value_sums_[2];                                  // which take turns
  float scores_[kQueriesAtOnce][kBlockKeys];            // which `weigh` turns into weights
  int8_t weights_[kQueriesAtOnce][Planes][kBlockKeys];  // the same, quantized
  Floats key_scales_[2][kVectors];
  Floats value_scales_[kVectors];
  // The rest are for each row of the group. Spare lanes read those beyond its last.
  Floats largest_[kQueriesAtOnce] = {};  // scores, and later sums of two neighbours' weights
  float new_tops_[kQueriesAtOnce] = {};  // of the states
  float tops_[kQueriesAtOnce];           // of the block
  float of_state_[kQueriesAtOnce];
  float of_block_[kQueriesAtOnce];
  float factors_[kQueriesAtOnce];  // that quantize the weights
  float steps_[kQueriesAtOnce];    // what 1 in weights_ is worth to the state
};

template <class V, void (*Scores)(const Dot&), void (*Values)(const Dot&)>
void attend(const Attend& a) {
  // The scales lie side by side. The multiplies prefetch the rest of the next block.
  unroll<4>([&](int i) IG_LAMBDA { prefetch<Hint::l2>(uintptr_t(a.scales) + a.ahead + i * kLine); });
  specialize<1, 2>(a.planes, [&](auto planes) { Attending<V, planes.value, Scores, Values>(a).run(); });
}

template <class V>
void merge(const float* states, int count, int value_size, float* totals) {
  using Floats = typename V::Floats;
  const int sums = value_size + kLineFloats;  // the floats before the top
  for (int i = 0; i < count; ++i, states += sums + kLineFloats, totals += sums + kLineFloats) {
    const float top = larger(states[sums], totals[sums]);
    const Floats of_state = power_of_two<V>(in_all_lanes<Floats>(states[sums] - top));
    const Floats of_total = power_of_two<V>(in_all_lanes<Floats>(totals[sums] - top));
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
