#include "decoder/delta_rule.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/sizes.h"
#include "base/view.h"
#include "kernels/kernels.h"
#include "program/program.h"
#include "program/workspace.h"
#include "runtime/float_mode.h"
#include "schedule/knobs.h"

namespace intelgemm {
namespace {

// A smaller decay counts as zero, which keeps denormals out.
constexpr float kLeastLogDecay = -30;
constexpr float kLogOfForgotten = kLeastLogDecay - 1;  // stands for all the smaller ones
constexpr float kLeastDecay = 0x1p-44f;                // lies between the exponentials of those two

// log(1 + y) for y from 0 to 1. It is our own, since C libraries differ in the last bit.
float log_of_one_plus(float y) {
  // The series of 2 atanh(z).
  const float z = y / (2 + y);
  const float square = z < 0x1p-20f ? 0 : z * z;
  float sum = 0;
  for (int power = 15; power > 0; power -= 2) sum = sum * square + 1.0f / float(power);
  return 2 * z * sum;
}

void add_products(const float* __restrict a, const float* __restrict b, int count, float* __restrict sums) {
  for (int i = 0; i < count; ++i) sums[i] += a[i] * b[i];
}

// The RMSNorm whose results have a length of one.
Norm unit_length_norm(int size) {
  const DefaultFloatMode mode;
  const volatile float count = float(size);  // so that it is read within the mode
  const volatile float epsilon = 1e-6f / count;
  return {.weights = std::vector<float>(size_t(size), 1 / std::sqrt(count)), .epsilon = epsilon};
}

}  // namespace

DeltaRule::Layout::Layout(const DeltaSettings& settings)
    : padded_key(int(round_up(settings.key_size, kLineFloats))),
      padded_value(int(round_up(settings.out.size, kLineFloats))),
      channels(2 * padded_key + padded_value),
      stride(padded_value + kBlockKeys),
      updates_at(padded_key * stride),
      log_decays_at(updates_at + kBlockKeys * padded_value),
      inputs_at(log_decays_at + kBlockKeys),
      block_floats(inputs_at + (settings.taps - 1 + kBlockKeys) * channels) {}

// One head of one sequence, for the rows of a pass. A token's *slot* is its place within its block.
class DeltaRule::Head {
 public:
  static int64_t scratch_floats(const Layout& layout) {
    return layout.block_floats + 2 * layout.channels + kSumRows * layout.stride;
  }

  Head(const DeltaRule& rule, const Pass& pass, int head, float* scratch);
  void run(const Sequence& sequence, const State& state);

 private:
  static constexpr int kSumRows = 4;
  // For each token of a block and for S, up to whole vectors.
  static constexpr int kDecaysRoom = kBlockKeys + kLineFloats;

  struct Gates {
    float strength = 0;
    float log_decay = 0;
  };

  float* block_at(const State& state, int position) const;
  const float* input(const Place& place, int row, int head, int size) const;
  void prefetch_block(const float* block, int tokens) const;
  float decays_until(const float* block, int slot, float* token_decays) const;
  void start_first_block(float* block) const;
  void start_block(const float* before, float* block) const;
  void convolve(float* block, int slot, int row) const;
  Gates gates_of(int row) const;
  float* take_token(float* block, int slot, Gates gates) const;
  void write_result(float* result, int row) const;

  const DeltaRule& rule_;
  const DeltaSettings& settings_;
  const Layout& layout_;
  const Kernels& kernels_;
  const View* const buffers_;
  const int head_;
  const float* next_heads_block_ = nullptr;  // which this thread is likely to take, and so prefetches
  // The seat's memory.
  float* const spare_block_;
  float* const qkv_;  // of the current token, after the convolution
  float* const ones_;
  float* const sums_;  // [kSumRows][stride]
};

DeltaRule::Head::Head(const DeltaRule& rule, const Pass& pass, int head, float* scratch)
    : rule_(rule),
      settings_(rule.settings_),
      layout_(rule.layout_),
      kernels_(*pass.knobs.kernels),
      buffers_(pass.buffers),
      head_(head),
      spare_block_(scratch),
      qkv_(spare_block_ + layout_.block_floats),
      ones_(qkv_ + layout_.channels),
      sums_(ones_ + layout_.channels) {
  std::fill_n(ones_, layout_.channels, 1.0f);
}

void DeltaRule::Head::run(const Sequence& sequence, const State& state) {
  float* block = nullptr;
  if (sequence.position > 0) {
    const int last = sequence.position - 1;
    block = block_at(state, last);
    prefetch_block(block, last % kBlockKeys + 1);
    if (sequence.rows == 1 && head_ + 1 < settings_.out.heads)
      next_heads_block_ = reinterpret_cast<const float*>(state.block(head_ + 1, last / kBlockKeys));
  }
  for (int row = sequence.first_row; row < sequence.end_row(); ++row) {
    const int position = sequence.position + row - sequence.first_row;
    const int slot = position % kBlockKeys;
    if (slot == 0) {
      const float* const before = block;
      block = block_at(state, position);
      if (before) {
        start_block(before, block);
      } else {
        start_first_block(block);
      }
    }
    convolve(block, slot, row);
    float* const result = take_token(block, slot, gates_of(row));
    write_result(result, row);
  }
}

// Blocks that the state does not store pass through the seat's own memory, and so stay in its caches.
float* DeltaRule::Head::block_at(const State& state, int position) const {
  const int index = position / kBlockKeys;
  return state.holds(index) ? reinterpret_cast<float*>(state.block(head_, index)) : spare_block_;
}

// One head of an input. Each of the place's own heads may hold several of this size.
const float* DeltaRule::Head::input(const Place& place, int row, int head, int size) const {
  const int together = place.size / size;
  return place.in(buffers_, head / together).floats(row) + head % together * size;
}

// The sums go down columns, in which order memory is slow. So this reads ahead of them, in a few streams.
void DeltaRule::Head::prefetch_block(const float* block, int tokens) const {
  constexpr int kStreams = 4;
  const int floats = layout_.updates_at + tokens * layout_.padded_value;
  const int stream_floats = floats / kLineFloats / kStreams * kLineFloats;
  for (int at = 0; at < stream_floats; at += kLineFloats)
    for (int stream = 0; stream < kStreams; ++stream) __builtin_prefetch(block + stream * stream_floats + at);
}

// Writes what is left at `slot` of each token up to it, and returns what is left of S.
float DeltaRule::Head::decays_until(const float* block, int slot, float* decays) const {
  const float* const log_decays = block + layout_.log_decays_at;
  const int count = slot + 2;  // the last is that of S
  std::fill_n(decays, kDecaysRoom, 0.0f);
  for (int i = 0; i <= slot; ++i) decays[i] = log_decays[slot] - log_decays[i];
  decays[count - 1] = log_decays[slot];
  for (int i = 0; i < count; ++i) decays[i] = decays[i] < kLeastLogDecay ? kLogOfForgotten : decays[i];
  kernels_.exponentials(decays, count);
  for (int i = 0; i < count; ++i) decays[i] = decays[i] < kLeastDecay ? 0 : decays[i];
  return decays[count - 1];
}

void DeltaRule::Head::start_first_block(float* block) const {
  std::fill_n(block, layout_.updates_at, 0.0f);
  std::fill_n(block + layout_.inputs_at, (settings_.taps - 1) * layout_.channels, 0.0f);
}

// Folds the tokens of the block before into S. The two blocks may be the same memory.
void DeltaRule::Head::start_block(const float* before, float* block) const {
  const int stride = layout_.stride;
  const int width = layout_.padded_value;
  alignas(kLine) float token_decays[kDecaysRoom];
  const float s_decay = decays_until(before, kBlockKeys - 1, token_decays);

  // The kernel makes two rows of S at once.
  for (int first_row = 0; first_row < layout_.padded_key; first_row += 2) {
    alignas(kLine) float weights[2][kBlockKeys];
    for (int i = 0; i < 2; ++i) {
      const float* const keys = before + (first_row + i) * stride + width;
      for (int token = 0; token < kBlockKeys; ++token) weights[i][token] = keys[token] * token_decays[token];
    }
    kernels_.combine({.rows = before + layout_.updates_at,
                      .stride = width,
                      .count = kBlockKeys,
                      .columns = width,
                      .weights = {weights[0], weights[1]},
                      .out = {sums_, sums_ + stride}});
    for (int i = 0; i < 2; ++i) {
      const int start = (first_row + i) * stride;
      for (int j = 0; j < width; ++j) block[start + j] = before[start + j] * s_decay + sums_[i * stride + j];
      std::fill_n(block + start + width, kBlockKeys, 0.0f);
    }
  }

  const float* const last_inputs = before + layout_.inputs_at + kBlockKeys * layout_.channels;
  std::copy_n(last_inputs, (settings_.taps - 1) * layout_.channels, block + layout_.inputs_at);
}

// Adds the token's inputs to the block, and leaves its q, k and v in `qkv_`.
void DeltaRule::Head::convolve(float* block, int slot, int row) const {
  const int heads = settings_.out.heads;
  const int key_heads = rule_.key_heads_;
  const int key_head = settings_.heads_alternate ? head_ % key_heads : head_ / (heads / key_heads);
  const int all_keys = key_heads * settings_.key_size;
  const int weights_per_tap = 2 * all_keys + heads * settings_.out.size;
  const int channels = layout_.channels;
  const int taps = settings_.taps;

  // `part` is 0, 1 or 2, for q, k or v.
  auto convolve_part = [&](int part, const Place& place, int head, int size) {
    const int first_channel = part * layout_.padded_key;
    float* const inputs = block + layout_.inputs_at + slot * channels + first_channel;
    const float* const weights = settings_.convolution.data() + part * all_keys + head * size;
    std::copy_n(input(place, row, head, size), size, inputs + (taps - 1) * channels);
    for (int tap = 0; tap < taps; ++tap)
      add_products(weights + tap * weights_per_tap, inputs + tap * channels, size, qkv_ + first_channel);
  };
  std::fill_n(qkv_, channels, 0.0f);
  convolve_part(0, settings_.q, key_head, settings_.key_size);
  convolve_part(1, settings_.k, key_head, settings_.key_size);
  convolve_part(2, settings_.v, head_, settings_.out.size);
  kernels_.gate(qkv_, ones_, channels, {.activation = Activation::silu}, qkv_);

  float* const q = qkv_;
  float* const k = q + layout_.padded_key;
  rule_.unit_length_.apply(kernels_, q, q);
  rule_.unit_length_.apply(kernels_, k, k);
}

// The limits keep denormals out, and the sums of logarithms small, so that their differences stay precise.
DeltaRule::Head::Gates DeltaRule::Head::gates_of(int row) const {
  const float rate = *input(settings_.rates, row, head_, 1) + settings_.rate_biases[head_];
  const float raw_strength = *input(settings_.strengths, row, head_, 1);
  alignas(kLine) float powers[kLineFloats] = {-std::min(std::fabs(rate), 60.0f),
                                              -std::min(raw_strength, 60.0f)};
  kernels_.exponentials(powers, 2);
  const float softplus = std::max(rate, 0.0f) + log_of_one_plus(powers[0]);
  return {.strength = 1 / (1 + std::min(powers[1], 0x1p40f)),
          .log_decay = std::max(settings_.decay_factors[head_] * softplus, kLogOfForgotten)};
}

// Adds the token's k, u and decay to the block. Returns its result, which lies in the last row of `sums_`.
float* DeltaRule::Head::take_token(float* block, int slot, Gates gates) const {
  const int stride = layout_.stride;
  const int width = layout_.padded_value;
  const float* const q = qkv_;
  const float* const k = q + layout_.padded_key;
  const float* const v = k + layout_.padded_key;

  float* const log_decays = block + layout_.log_decays_at;
  log_decays[slot] = (slot > 0 ? log_decays[slot - 1] : 0) + gates.log_decay;
  alignas(kLine) float token_decays[kDecaysRoom];
  const float s_decay = decays_until(block, slot, token_decays);

  // One pass multiplies k and q by the block's S, and by the keys of its tokens, this one included.
  float* const k_s = sums_;
  float* const q_s = sums_ + stride;
  float* const k_keys = k_s + width;
  float* const q_keys = q_s + width;
  for (int i = 0; i < settings_.key_size; ++i) block[i * stride + width + slot] = k[i];
  kernels_.combine({.rows = block,
                    .stride = stride,
                    .count = settings_.key_size,
                    .columns = width + int(round_up(slot + 1, kLineFloats)),
                    .weights = {k, q},
                    .out = {k_s, q_s},
                    .following = next_heads_block_});

  // The products with the earlier tokens' keys, decayed, weigh those tokens' updates.
  float* const k_updates = sums_ + 2 * stride;
  float* const q_updates = sums_ + 3 * stride;
  for (int i = 0; i < slot; ++i) k_keys[i] *= token_decays[i];
  for (int i = 0; i < slot; ++i) q_keys[i] *= token_decays[i];
  kernels_.combine({.rows = block + layout_.updates_at,
                    .stride = width,
                    .count = slot,
                    .columns = width,
                    .weights = {k_keys, q_keys},
                    .out = {k_updates, q_updates},
                    .following = next_heads_block_ ? next_heads_block_ + layout_.updates_at : nullptr});

  float* const u = block + layout_.updates_at + slot * width;
  float* const result = q_updates;
  const float q_k = q_keys[slot];
  const float scale = 1 / std::sqrt(float(settings_.key_size));
  for (int i = 0; i < width; ++i) u[i] = gates.strength * (v[i] - (k_s[i] * s_decay + k_updates[i]));
  for (int i = 0; i < width; ++i) result[i] = (q_s[i] * s_decay + result[i] + q_k * u[i]) * scale;
  return result;
}

// Applies the norm and the gate.
void DeltaRule::Head::write_result(float* result, int row) const {
  const int size = settings_.out.size;
  float* const gates = sums_ + 2 * layout_.stride;  // a copy, since the kernel reads whole vectors
  settings_.norm.apply(kernels_, result, result);
  std::copy_n(input(settings_.gates, row, head_, size), size, gates);
  kernels_.gate(gates, result, size, {.activation = Activation::silu}, result);
  std::copy_n(result, size, settings_.out.in(buffers_, head_).floats(row));
}

DeltaRule::DeltaRule(DeltaSettings settings)
    : settings_(std::move(settings)),
      key_heads_(settings_.k.heads * settings_.k.size / settings_.key_size),
      layout_(settings_),
      unit_length_(unit_length_norm(settings_.key_size)) {}

void DeltaRule::append(Program& program, Pass& pass) const {
  const int heads = settings_.out.heads;
  const int sequences = int(pass.sequences.size());
  Workspace& workspace = program.workspace();
  workspace.reserve_private(Head::scratch_floats(layout_) * kFloatBytes);
  // The indices go head by head, so that each thread gets those that lie on its node.
  auto run_head = [this, &pass, &workspace, step = pass.step, sequences](int seat, int index) {
    const Sequence& sequence = pass.sequences[index % sequences];
    Head head(*this, pass, index / sequences, reinterpret_cast<float*>(workspace.private_memory(seat)));
    head.run(sequence, sequence.state_of(step));
  };
  // A token reads what lies before the decays.
  const int64_t bytes = int64_t(pass.rows()) * heads * layout_.log_decays_at * kFloatBytes;
  append_loop(program, "delta rule", heads * sequences, pass.knobs.threads_for(bytes), run_head);
}

std::optional<StateShape> DeltaRule::state_shape() const {
  // With a window of two, the first token of a block needs the block before.
  return StateShape{.heads = settings_.out.heads,
                    .window = 2,
                    .block_bytes = layout_.block_floats * kFloatBytes,
                    .is_recurrent = true};
}

}  // namespace intelgemm
