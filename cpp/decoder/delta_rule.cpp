#include "decoder/delta_rule.h"

#include <cmath>

namespace intelgemm {
namespace {

constexpr float kForgotten = -30;  // the logarithm of a decay that counts as zero, which keeps denormals out

// log(1 + y) for y from 0 to 1. It is our own, since C libraries differ in the last bit.
float log_of_one_plus(float y) {
  const float z = y / (2 + y), square = z < 0x1p-20f ? 0 : z * z;
  float sum = 0;
  for (int power = 15; power > 0; power -= 2) sum = sum * square + 1.0f / float(power);
  return 2 * z * sum;
}

void add_products(const float* __restrict a, const float* __restrict b, int count, float* __restrict sums) {
  for (int i = 0; i < count; ++i) sums[i] += a[i] * b[i];
}

}  // namespace

// One head of one sequence, for the rows of a pass.
class DeltaRule::Head {
 public:
  static int64_t scratch_floats(const DeltaRule& rule) {
    return rule.block_floats_ + 2 * rule.channels_ + 4 * rule.stride_;
  }

  Head(const DeltaRule& rule, const Pass& pass, int head, float* scratch)
      : rule_(rule),
        settings_(rule.settings_),
        kernels_(*pass.knobs.kernels),
        buffers_(pass.buffers),
        head_(head),
        spare_(scratch),
        mixed_(spare_ + rule.block_floats_),
        ones_(mixed_ + rule.channels_),
        sums_(ones_ + rule.channels_) {
    std::fill_n(ones_, rule.channels_, 1.0f);
  }

  // Blocks that the state does not store pass through the seat's own memory, and so stay in its caches.
  void run(const Sequence& sequence, const State& state) {
    auto stored = [&](int position) {
      return state.holds(position / kBlockKeys)
                 ? reinterpret_cast<float*>(state.block(head_, position / kBlockKeys))
                 : spare_;
    };
    float* block = sequence.position > 0 ? stored(sequence.position - 1) : nullptr;
    if (block) load_ahead(block, (sequence.position - 1) % kBlockKeys + 1);
    if (block && sequence.rows == 1 && head_ + 1 < settings_.out.heads)
      following_ =
          reinterpret_cast<const float*>(state.block(head_ + 1, (sequence.position - 1) / kBlockKeys));
    for (int row = 0; row < sequence.rows; ++row) {
      const int position = sequence.position + row, slot = position % kBlockKeys;
      if (slot == 0) start_block(std::exchange(block, stored(position)), stored(position));
      convolve(block, slot, sequence.first_row + row);
      take_token(block, slot, sequence.first_row + row);
    }
  }

 private:
  // The sums go down columns, in which order memory is slow. So this reads ahead of them, in a few streams.
  void load_ahead(const float* block, int tokens) const {
    constexpr int kStreams = 4;
    const int count = rule_.updates_at_ + tokens * rule_.value_room_,
              length = count / kLineFloats / kStreams * kLineFloats;
    for (int at = 0; at < length; at += kLineFloats)
      for (int i = 0; i < kStreams; ++i) __builtin_prefetch(block + i * length + at);
  }

  const float* part_of(const Place& place, int row, int index, int size) const {
    const int within = place.size / size;
    return place.in(buffers_, index / within).floats(row) + index % within * size;
  }

  // Writes what is left at `slot` of each token up to it, and returns what is left of S.
  float decays_until(const float* block, int slot, float* left) const {
    const float* const logarithms = block + rule_.decays_at_;
    std::fill_n(left, kBlockKeys + kLineFloats, 0.0f);
    for (int i = 0; i <= slot; ++i) left[i] = logarithms[slot] - logarithms[i];
    left[slot + 1] = logarithms[slot];
    for (int i = 0; i <= slot + 1; ++i) left[i] = left[i] < kForgotten ? kForgotten - 1 : left[i];
    kernels_.exponentials(left, slot + 2);
    for (int i = 0; i <= slot + 1; ++i) left[i] = left[i] < 0x1p-44f ? 0 : left[i];
    return left[slot + 1];
  }

  // The two may be the same. `before` is null at the start of a sequence.
  void start_block(const float* before, float* block) const {
    const int stride = rule_.stride_, width = rule_.value_room_,
              history = (settings_.taps - 1) * rule_.channels_;
    if (!before) {
      std::fill_n(block, rule_.updates_at_, 0.0f);
      std::fill_n(block + rule_.inputs_at_, history, 0.0f);
      return;
    }
    alignas(kLine) float left[kBlockKeys + kLineFloats], weights[2][kBlockKeys];
    const float kept = decays_until(before, kBlockKeys - 1, left);
    for (int pair = 0; pair < rule_.key_room_; pair += 2) {
      for (int i = 0; i < 2; ++i) {
        const float* const keys = before + (pair + i) * stride + width;
        for (int token = 0; token < kBlockKeys; ++token) weights[i][token] = keys[token] * left[token];
      }
      const float* const us = before + rule_.updates_at_;
      kernels_.combine({us, width, kBlockKeys, width, {weights[0], weights[1]}, {sums_, sums_ + stride}});
      for (int i = 0; i < 2; ++i) {
        const int start = (pair + i) * stride;
        for (int j = 0; j < width; ++j) block[start + j] = before[start + j] * kept + sums_[i * stride + j];
        std::fill_n(block + start + width, kBlockKeys, 0.0f);
      }
    }
    std::copy_n(before + rule_.inputs_at_ + kBlockKeys * rule_.channels_, history, block + rule_.inputs_at_);
  }

  // Leaves the token's q, k and v in `mixed_`. q and k have a length of one.
  void convolve(float* block, int slot, int row) const {
    const int heads = settings_.out.heads, key_heads = rule_.key_heads_, channels = rule_.channels_;
    const int key_head = settings_.heads_alternate ? head_ % key_heads : head_ / (heads / key_heads);
    const int key_width = key_heads * settings_.key_size, all = 2 * key_width + heads * settings_.out.size;
    float* const inputs = block + rule_.inputs_at_ + slot * channels;
    std::fill_n(mixed_, channels, 0.0f);
    for (int part = 0; part < 3; ++part) {
      const Place& place = part == 0 ? settings_.q : part == 1 ? settings_.k : settings_.v;
      int size = part < 2 ? settings_.key_size : settings_.out.size, index = part < 2 ? key_head : head_;
      const int start = part * rule_.key_room_;
      std::copy_n(part_of(place, row, index, size), size, inputs + (settings_.taps - 1) * channels + start);
      for (int tap = 0; tap < settings_.taps; ++tap) {
        add_products(&settings_.convolution[tap * all + part * key_width + index * size],
                     inputs + tap * channels + start, size, mixed_ + start);
      }
    }
    kernels_.gate(mixed_, ones_, channels, {Activation::silu}, mixed_);
    for (float* const x : {mixed_, mixed_ + rule_.key_room_}) rule_.unit_length_.apply(kernels_, x, x);
  }

  void take_token(float* block, int slot, int row) const {
    const int stride = rule_.stride_, width = rule_.value_room_, size = settings_.out.size;
    const float *const q = mixed_, *const k = q + rule_.key_room_, *const v = k + rule_.key_room_;
    const float rate = *part_of(settings_.rates, row, head_, 1) + settings_.rate_biases[head_];
    alignas(kLine) float powers[kLineFloats] = {
        -std::min(std::fabs(rate), 60.0f), -std::min(*part_of(settings_.strengths, row, head_, 1), 60.0f)};
    kernels_.exponentials(powers, 2);
    const float strength = 1 / (1 + std::min(powers[1], 0x1p40f));
    float logarithm = settings_.decay_factors[head_] * (std::max(rate, 0.0f) + log_of_one_plus(powers[0]));
    // The limit keeps the sums small, so that their differences stay precise.
    float* const logarithms = block + rule_.decays_at_;
    logarithms[slot] = (slot > 0 ? logarithms[slot - 1] : 0) + std::max(logarithm, kForgotten - 1);
    alignas(kLine) float left[kBlockKeys + kLineFloats];
    const float kept = decays_until(block, slot, left);

    // k and q times S, and times the keys of the block's tokens. The latter then weigh those tokens' u.
    float *const by_key = sums_, *const by_query = sums_ + stride, *const recalled = sums_ + 2 * stride,
                 *const result = sums_ + 3 * stride;
    for (int i = 0; i < settings_.key_size; ++i) block[i * stride + width + slot] = k[i];
    const int columns = width + int(round_up(slot + 1, kLineFloats));
    kernels_.combine({block, stride, settings_.key_size, columns, {k, q}, {by_key, by_query}, following_});
    for (float* const products : {by_key + width, by_query + width})
      std::transform(products, products + slot, left, products, std::multiplies());
    const float* const us = block + rule_.updates_at_;
    Combine updates{us, width, slot, width, {by_key + width, by_query + width}, {recalled, result}};
    updates.following = following_ ? following_ + rule_.updates_at_ : nullptr;
    kernels_.combine(updates);
    float* const u = block + rule_.updates_at_ + slot * width;
    const float own = by_query[width + slot], scale = 1 / std::sqrt(float(settings_.key_size));
    for (int i = 0; i < width; ++i) u[i] = strength * (v[i] - (by_key[i] * kept + recalled[i]));
    for (int i = 0; i < width; ++i) result[i] = (by_query[i] * kept + result[i] + own * u[i]) * scale;

    settings_.norm.apply(kernels_, result, result);
    std::copy_n(part_of(settings_.gates, row, head_, size), size, recalled);
    kernels_.gate(recalled, result, size, {Activation::silu}, result);
    std::copy_n(result, size, settings_.out.in(buffers_, head_).floats(row));
  }

  const DeltaRule& rule_;
  const DeltaSettings& settings_;
  const Kernels& kernels_;
  const View* const buffers_;
  const int head_;
  const float* following_ = nullptr;  // the next head's block, which this thread is likely to take
  float *const spare_, *const mixed_, *const ones_, *const sums_;
};

DeltaRule::DeltaRule(DeltaSettings settings)
    : settings_(std::move(settings)),
      key_heads_(settings_.k.heads * settings_.k.size / settings_.key_size),
      key_room_(int(round_up(settings_.key_size, kLineFloats))),
      value_room_(int(round_up(settings_.out.size, kLineFloats))),
      channels_(2 * key_room_ + value_room_),
      stride_(value_room_ + kBlockKeys),
      updates_at_(key_room_ * stride_),
      decays_at_(updates_at_ + kBlockKeys * value_room_),
      inputs_at_(decays_at_ + kBlockKeys),
      block_floats_(inputs_at_ + (settings_.taps - 1 + kBlockKeys) * channels_) {
  const DefaultFloatMode mode;
  const volatile float size = float(settings_.key_size);  // so that it is read within the mode
  unit_length_ = {std::vector<float>(size_t(size), 1 / std::sqrt(size)), 1e-6f / size};
}

// Turns go by head, so that each thread gets those that lie on its node.
void DeltaRule::append(Program& program, Pass& pass) const {
  const int heads = settings_.out.heads, sequences = int(pass.sequences.size());
  const int64_t bytes = int64_t(pass.rows()) * heads * decays_at_ * kFloatBytes;
  program.workspace().reserve_own(Head::scratch_floats(*this) * kFloatBytes);
  append_loop(
      program, "delta rule", heads * sequences, pass.knobs.threads_for(bytes),
      [this, &pass, &workspace = program.workspace(), step = pass.step, sequences](int seat, int index) {
        const Sequence& sequence = pass.sequences[index % sequences];
        Head head(*this, pass, index / sequences, reinterpret_cast<float*>(workspace.own(seat)));
        head.run(sequence, sequence.state_of(step));
      });
}

}  // namespace intelgemm
