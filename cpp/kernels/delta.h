// The delta rule's arithmetic. decoder/delta_rule.h has the terms, and kernels.h says what each function
// does.
//
// Each lane is a column, and each sum is a chain of fused multiply-adds in a fixed order. So neither the
// width of the vectors nor the number of tokens that run together changes a bit.
#pragma once

#include "kernels/gate.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// Some sums that are a line wide, in registers.
template <class V, int Count>
struct LineSums {
  using Floats = typename V::Floats;
  static constexpr int kParts = kLineFloats / V::kLanes;

  Floats sums[Count][kParts] = {};

  // Adds the line to the sums from `first` on, each time with the weight that weight_of(sum) gives.
  template <class WeightOf>
  IG_INLINE void add(const float* line, WeightOf&& weight_of, int first = 0) {
    Floats parts[kParts];
    unroll<kParts>([&](int part) IG_LAMBDA { parts[part] = load<Floats>(line + part * V::kLanes); });
    unroll<Count>([&](int sum) IG_LAMBDA {
      if (sum < first) return;
      const Floats weight = in_all_lanes<Floats>(weight_of(sum));
      unroll<kParts>([&](int part) IG_LAMBDA {
        sums[sum][part] = V::add_product(parts[part], weight, sums[sum][part]);
      });
    });
  }
  IG_INLINE void scale(int sum, float factor) {
    unroll<kParts>([&](int part) IG_LAMBDA { sums[sum][part] *= factor; });
  }
  IG_INLINE void write(int sum, float* line) const {
    unroll<kParts>([&](int part) IG_LAMBDA { store(line + part * V::kLanes, sums[sum][part]); });
  }
};

// Calls take(the number of tokens as a constant, the first of them) for tiles that fill the registers.
template <class V, class Take>
IG_INLINE void for_each_tile(const DeltaTokens& tokens, Take&& take) {
  constexpr int kMost = V::kBytes == 64 ? 4 : V::kBytes == 32 ? 3 : 1;
  int first = 0;
  for (; first + kMost <= tokens.count; first += kMost) take(Constant<kMost>{}, first);
  for (; first < tokens.count; ++first) take(Constant<1>{}, first);
}

// Sum 2i is token i's k times the lines, and the next one its q. With each line it prefetches from `fetched`,
// which then moves on by `fetch_step`.
template <class V, int Count>
IG_INLINE LineSums<V, 2 * Count> times_k_and_q(const DeltaTokens& tokens, int first, const float* lines,
                                               int line_step, uintptr_t fetched, int64_t fetch_step) {
  const float* const q = tokens.q + first * tokens.stride;
  const float* const k = tokens.k + first * tokens.stride;
  const int64_t stride = tokens.stride;
  LineSums<V, 2 * Count> sums;
  for (int64_t i = 0; i < tokens.key_size; ++i, lines += line_step, fetched += uintptr_t(fetch_step)) {
    prefetch<Hint::l2>(fetched);
    sums.add(lines, [&](int sum) IG_LAMBDA {
      const float* const values = sum % 2 ? q : k;  // named, or GCC 12's sanitizers lose the index below
      return values[sum / 2 * stride + i];
    });
  }
  return sums;
}

template <class V>
void convolve(const float* inputs, const float* weights, int taps, int channels, float* out) {
  using Floats = typename V::Floats;
  for (int at = 0; at < channels; at += V::kLanes) {
    Floats sum = {};
    for (int from = at; from < taps * channels; from += channels)
      sum = V::add_product(load<Floats>(inputs + from), load<Floats>(weights + from), sum);
    store(out + at, sum);
  }
  // Apart, since each is a long chain, and only short loops overlap theirs.
  for (int at = 0; at < channels; at += V::kLanes)
    store(out + at, activate<V, Activation::silu>(load<Floats>(out + at)));
}

template <class V>
void compare_keys(const DeltaTokens& tokens, float* keys) {
  for (int token = 0; token < tokens.count; ++token) {
    const float* const k = tokens.k + token * tokens.stride;
    float* const column = keys + tokens.first_slot + token;
    for (int i = 0; i < tokens.key_size; ++i) column[i * kBlockKeys] = k[i];
  }
  for_each_tile<V>(tokens, [&](auto count, int first) IG_LAMBDA {
    for (int slot = 0; slot < tokens.first_slot + first + count; slot += kLineFloats) {
      const auto sums =
          times_k_and_q<V, count.value>(tokens, first, keys + slot, kBlockKeys, uintptr_t(keys), 0);
      unroll<2 * count.value>([&](int sum) IG_LAMBDA {
        sums.write(sum, tokens.weights_of(first + sum / 2).of_updates[sum % 2] + slot);
      });
    }
  });
}

template <class V>
void decay(const float* log_decays, int slot, const DeltaWeights& products, DeltaWeights& out) {
  using Floats = typename V::Floats;
  auto left_after = [](Floats log)
                        IG_LAMBDA { return log < kLeastLogDecay ? Floats{} : exponential<V>(log); };
  const Floats latest = in_all_lanes<Floats>(log_decays[slot]);
  for (int at = 0; at <= slot; at += V::kLanes) {
    const Floats left = left_after(latest - load<Floats>(log_decays + at));
    for (int i = 0; i < 2; ++i)
      store(out.of_updates[i] + at, load<Floats>(products.of_updates[i] + at) * left);
  }
  out.of_matrix = left_after(latest)[0];
}

template <class V, int Count>
IG_INLINE void recur_tile(const DeltaTokens& tokens, int first, float* slice, int64_t ahead) {
  using Floats = typename V::Floats;
  const int first_slot = tokens.first_slot + first;
  float* const updates = slice + tokens.key_size * kLineFloats;
  auto weights_of = [&](int sum)
                        IG_LAMBDA -> const DeltaWeights& { return tokens.weights_of(first + sum / 2); };
  // Unless it is told of another slice, it prefetches the next tile's tokens.
  const int64_t tile_bytes = Count * tokens.stride * int64_t(sizeof(float));
  const uintptr_t fetched = ahead ? uintptr_t(slice) + uintptr_t(ahead)
                                  : uintptr_t(tokens.q + first * tokens.stride) + uintptr_t(tile_bytes);
  const int64_t fetch_step = ahead ? kLine : tile_bytes / tokens.key_size;
  auto sums = times_k_and_q<V, Count>(tokens, first, slice, kLineFloats, fetched, fetch_step);
  auto add_update = [&](int slot, int first_sum) IG_LAMBDA {
    auto weight_of = [&](int sum) IG_LAMBDA { return weights_of(sum).of_updates[sum % 2][slot]; };
    sums.add(updates + slot * kLineFloats, weight_of, first_sum);
  };

  unroll<2 * Count>([&](int sum) IG_LAMBDA { sums.scale(sum, weights_of(sum).of_matrix); });
  for (int slot = 0; slot < first_slot; ++slot) {
    if (Count == 1 && ahead) prefetch<Hint::l2>(uintptr_t(updates + slot * kLineFloats) + uintptr_t(ahead));
    add_update(slot, 0);
  }
  // Each token's update goes into its own q's sum, and into both sums of the tokens after it.
  unroll<Count>([&](int token) IG_LAMBDA {
    float* const v = tokens.v + (first + token) * tokens.stride;
    float* const update = updates + (first_slot + token) * kLineFloats;
    const float strength = weights_of(2 * token).strength;
    unroll<kLineFloats / V::kLanes>([&](int part) IG_LAMBDA {
      const int at = part * V::kLanes;
      store(update + at, (load<Floats>(v + at) - sums.sums[2 * token][part]) * strength);
    });
    add_update(first_slot + token, 2 * token + 1);
    sums.write(2 * token + 1, v);
  });
}

template <class V>
void recur(const DeltaTokens& whole, float* slice, int64_t ahead) {
  const DeltaTokens tokens = whole;  // or each store would load it again
  for_each_tile<V>(tokens, [&](auto count, int first)
                               IG_LAMBDA { recur_tile<V, count.value>(tokens, first, slice, ahead); });
}

template <class V>
void fold(const float* before, const float* keys, const DeltaWeights& left, int key_size, float* after) {
  using Floats = typename V::Floats;
  constexpr int kRows = 8 * V::kLanes / kLineFloats;
  alignas(kLine) float updates[kBlockKeys * kLineFloats];
  for (int at = 0; at < kBlockKeys * kLineFloats; at += V::kLanes) {
    const Floats update = load<Floats>(before + key_size * kLineFloats + at);
    store(updates + at, update * left.of_updates[0][at / kLineFloats]);
  }
  for (int first = 0; first < key_size; first += kRows, keys += kRows * kBlockKeys) {
    LineSums<V, kRows> sums;
    unroll<kRows * sums.kParts>([&](int i) IG_LAMBDA {
      const Floats old = load<Floats>(before + first * kLineFloats + i * V::kLanes);
      sums.sums[i / sums.kParts][i % sums.kParts] = old * left.of_matrix;
    });
    for (int slot = 0; slot < kBlockKeys; ++slot)
      sums.add(updates + slot * kLineFloats,
               [&](int row) IG_LAMBDA { return keys[row * kBlockKeys + slot]; });
    unroll<kRows>([&](int row) IG_LAMBDA { sums.write(row, after + (first + row) * kLineFloats); });
  }
}

}  // namespace
}  // namespace intelgemm
