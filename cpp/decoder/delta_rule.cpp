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
#include "runtime/lines.h"
#include "schedule/knobs.h"

namespace intelgemm {
namespace {

constexpr float kLogOfForgotten = kLeastLogDecay - 1;  // stands for all the smaller decays

// Of one head in one block.
struct Decays {
  float logarithms[kBlockKeys];  // of the decay from the block's start to each slot
  DeltaWeights left_at_end;      // once the block is whole
};

template <class T>
constexpr int kFloatsOf = int(sizeof(T) / sizeof(float));

// The rows of a pass that one sequence has in one block. A token's *slot* is its place within its block.
struct Segment {
  int block;
  int first_slot;
  int first_row;
  int rows;  // none beyond the sequence's last segment
};

Segment segment_of(const Sequence& sequence, int number) {
  const int block = sequence.position / kBlockKeys + number;
  const int first = std::max(block * kBlockKeys, sequence.position);
  const int end = std::min((block + 1) * kBlockKeys, sequence.end_position());
  return {.block = block,
          .first_slot = first % kBlockKeys,
          .first_row = sequence.first_row + first - sequence.position,
          .rows = std::max(end - first, 0)};
}

// Wherever its rows start.
int most_segments(const Sequence& sequence) { return int(ceil_div(sequence.rows - 1, kBlockKeys)) + 1; }

// log(1 + y) for y from 0 to 1. It is our own, since C libraries differ in the last bit.
float log_of_one_plus(float y) {
  // The series of 2 atanh(z).
  const float z = y / (2 + y);
  const float square = z < 0x1p-20f ? 0 : z * z;
  float sum = 0;
  for (int power = 15; power > 0; power -= 2) sum = sum * square + 1.0f / float(power);
  return 2 * z * sum;
}

// The RMSNorm whose results have a length of one, or of one over the root of their size.
Norm norm_to_length(int size, bool is_over_root_of_size) {
  const DefaultFloatMode mode;
  const volatile float count = float(size);  // so that it is read within the mode
  const volatile float epsilon = 1e-6f / count;
  const float weight = 1 / (is_over_root_of_size ? count : std::sqrt(count));
  return {.weights = std::vector<float>(size_t(size), weight), .epsilon = epsilon};
}

// Returns the end of the padded copy.
float* copy_padded(const float* from, int size, float* to) {
  float* const end = to + round_up(size, kLineFloats);
  std::fill(std::copy_n(from, size, to), end, 0.0f);
  return end;
}

}  // namespace

DeltaRule::Layout::Layout(const DeltaSettings& settings)
    : key_heads(settings.k.heads * settings.k.size / settings.key_size),
      group(settings.out.heads / key_heads),
      padded_key(int(round_up(settings.key_size, kLineFloats))),
      padded_value(int(round_up(settings.out.size, kLineFloats))),
      channels(2 * padded_key + group * padded_value),
      slices(group * padded_value / kLineFloats),
      slice_floats((padded_key + kBlockKeys) * kLineFloats),
      decays_at(padded_key * kBlockKeys),
      inputs_at(decays_at + group * kFloatsOf<Decays>),
      slices_at(inputs_at + (settings.taps - 1 + kBlockKeys) * channels),
      block_floats(slices_at + slices * slice_floats),
      token_floats(channels + group * kFloatsOf<DeltaWeights>) {}

// What the three stages of one pass do for each of their indices.
class DeltaRule::Stages {
 public:
  Stages(const DeltaRule& rule, Program& program, const Pass& pass);

  void weigh(int seat, int key_head, const Sequence& sequence, const Segment& segment) const;
  void recur(int seat, int key_head, const Sequence& sequence, int slice) const;
  void write_result(int seat, int row, int key_head) const;

 private:
  float* seats_floats(int seat) const { return reinterpret_cast<float*>(workspace_.private_memory(seat)); }
  float* token_at(int key_head, int row) const { return tokens_.floats(key_head * pass_.rows() + row); }
  Decays& decays_in(float* shared_part, int member) const {
    return reinterpret_cast<Decays*>(shared_part + layout_.decays_at)[member];
  }
  float* stored_block(const Sequence& sequence, int key_head, int block) const;
  float* shared_part(const Sequence& sequence, int key_head, int block) const;
  DeltaTokens tokens_of(int key_head, const Segment& segment, int slice) const;
  const float* input(const Place& place, int row, int head, int size) const;
  template <class Visit>
  void for_each_input(int key_head, int row, Visit&& visit) const;

  void gather_inputs(int key_head, int row, float* to) const;
  void gather_earlier_inputs(int key_head, const Sequence& sequence, int block, float* to) const;
  void convolve(int seat, int key_head, const Sequence& sequence, const Segment& segment) const;
  void apply_gates(int head, int row, int slot, const DeltaWeights& products, Decays& decays,
                   DeltaWeights& weights) const;

  const DeltaRule& rule_;
  const DeltaSettings& settings_;
  const Layout layout_;
  const Kernels& kernels_;
  const Workspace& workspace_;
  const Pass& pass_;
  const size_t step_;
  const View tokens_;       // [key head][row]
  const View spare_parts_;  // [key head][row / kBlockKeys], the shared parts of blocks that are not stored
};

DeltaRule::Stages::Stages(const DeltaRule& rule, Program& program, const Pass& pass)
    : rule_(rule),
      settings_(rule.settings_),
      layout_(rule.layout_),
      kernels_(*pass.knobs.kernels),
      workspace_(program.workspace()),
      pass_(pass),
      step_(pass.step),
      tokens_(program.floats(layout_.key_heads * pass.rows(), layout_.token_floats)),
      spare_parts_(program.floats(layout_.key_heads * (pass.rows() / kBlockKeys), layout_.inputs_at)) {
  // The other parts of such a block pass through a seat's own memory, and so stay in its caches.
  const int inputs_floats = layout_.slices_at - layout_.inputs_at;
  program.workspace().reserve_private(std::max(inputs_floats, layout_.slice_floats) * kFloatBytes);
}

// Null for one that the pass goes all through, and that the state does not store.
float* DeltaRule::Stages::stored_block(const Sequence& sequence, int key_head, int block) const {
  const State& state = sequence.state_of(step_);
  return state.holds(block) ? reinterpret_cast<float*>(state.block(key_head, block)) : nullptr;
}

float* DeltaRule::Stages::shared_part(const Sequence& sequence, int key_head, int block) const {
  if (float* const stored = stored_block(sequence, key_head, block)) return stored;
  const int first_row = sequence.first_row + block * kBlockKeys - sequence.position;
  return spare_parts_.floats(key_head * (pass_.rows() / kBlockKeys) + first_row / kBlockKeys);
}

DeltaTokens DeltaRule::Stages::tokens_of(int key_head, const Segment& segment, int slice) const {
  float* const token = token_at(key_head, segment.first_row);
  const int member = slice * kLineFloats / layout_.padded_value;
  return {.q = token,
          .k = token + layout_.padded_key,
          .v = token + 2 * layout_.padded_key + slice * kLineFloats,
          .weights = reinterpret_cast<DeltaWeights*>(token + layout_.channels) + member,
          .stride = tokens_.stride / kFloatBytes,
          .key_size = layout_.padded_key,
          .first_slot = segment.first_slot,
          .count = segment.rows};
}

// One head of an input. Each of the place's own heads may hold several of this size.
const float* DeltaRule::Stages::input(const Place& place, int row, int head, int size) const {
  const int together = place.size / size;
  return place.in(pass_.buffers, head / together).floats(row) + head % together * size;
}

// Calls visit(values, size) for the parts of a row's channels, in their order.
template <class Visit>
void DeltaRule::Stages::for_each_input(int key_head, int row, Visit&& visit) const {
  const int key_size = settings_.key_size;
  const int value_size = settings_.out.size;
  visit(input(settings_.q, row, key_head, key_size), key_size);
  visit(input(settings_.k, row, key_head, key_size), key_size);
  for (int member = 0; member < layout_.group; ++member)
    visit(input(settings_.v, row, rule_.head_of(key_head, member), value_size), value_size);
}

void DeltaRule::Stages::gather_inputs(int key_head, int row, float* to) const {
  for_each_input(key_head, row, [&](const float* values, int size) { to = copy_padded(values, size, to); });
}

// Those of the last tokens before a block. This pass may have them, or else the block where it starts.
void DeltaRule::Stages::gather_earlier_inputs(int key_head, const Sequence& sequence, int block,
                                              float* to) const {
  const int earlier = settings_.taps - 1;
  for (int position = block * kBlockKeys - earlier; position < block * kBlockKeys; ++position) {
    if (position < 0) {
      std::fill_n(to, layout_.channels, 0.0f);
    } else if (position >= sequence.position) {
      gather_inputs(key_head, sequence.first_row + position - sequence.position, to);
    } else {
      const int last_block = (sequence.position - 1) / kBlockKeys;
      const float* const inputs = stored_block(sequence, key_head, last_block) + layout_.inputs_at;
      const int index = earlier + position - last_block * kBlockKeys;
      std::copy_n(inputs + index * layout_.channels, layout_.channels, to);
    }
    to += layout_.channels;
  }
}

// Adds the tokens' inputs to the block, and gives each its q, k and v.
void DeltaRule::Stages::convolve(int seat, int key_head, const Sequence& sequence,
                                 const Segment& segment) const {
  const int taps = settings_.taps;
  const int channels = layout_.channels;
  const float* const weights = rule_.convolution_.data() + key_head * taps * channels;
  float* const stored = stored_block(sequence, key_head, segment.block);
  float* inputs = stored ? stored + layout_.inputs_at + segment.first_slot * channels : seats_floats(seat);
  auto prefetch = [](const float* values, int size) { prefetch_range(values, size * kFloatBytes); };

  for_each_input(key_head, segment.first_row, prefetch);
  if (segment.first_slot == 0) gather_earlier_inputs(key_head, sequence, segment.block, inputs);
  const int end_row = segment.first_row + segment.rows;
  for (int row = segment.first_row; row < end_row; ++row, inputs += channels) {
    if (row + 1 < end_row) for_each_input(key_head, row + 1, prefetch);
    gather_inputs(key_head, row, inputs + (taps - 1) * channels);
    float* const q = token_at(key_head, row);
    for (int at = 0; at < layout_.token_floats; at += kLineFloats) prefetch_to_write(q + at);
    float* const k = q + layout_.padded_key;
    kernels_.delta.convolve(inputs, weights, taps, channels, q);
    rule_.q_norm_.apply(kernels_, q, q);
    rule_.k_norm_.apply(kernels_, k, k);
  }
}

// The limits keep denormals out, and the sums of logarithms small, so that their differences stay precise.
void DeltaRule::Stages::apply_gates(int head, int row, int slot, const DeltaWeights& products, Decays& decays,
                                    DeltaWeights& weights) const {
  const float rate = *input(settings_.rates, row, head, 1) + settings_.rate_biases[head];
  const float raw_strength = *input(settings_.strengths, row, head, 1);
  alignas(kLine) float powers[kLineFloats] = {-std::min(std::fabs(rate), 60.0f),
                                              -std::min(raw_strength, 60.0f)};
  kernels_.exponentials(powers, 2);
  const float softplus = std::max(rate, 0.0f) + log_of_one_plus(powers[0]);
  const float log_decay = std::max(settings_.decay_factors[head] * softplus, kLogOfForgotten);
  decays.logarithms[slot] = (slot > 0 ? decays.logarithms[slot - 1] : 0) + log_decay;
  weights.strength = 1 / (1 + std::min(powers[1], 0x1p40f));
  kernels_.delta.decay(decays.logarithms, slot, products, weights);
}

void DeltaRule::Stages::weigh(int seat, int key_head, const Sequence& sequence,
                              const Segment& segment) const {
  if (segment.rows == 0) return;
  float* const shared = shared_part(sequence, key_head, segment.block);
  // The kernels take whole vectors of slots, and what lay in the later ones might be slow denormals.
  if (segment.first_slot == 0) std::fill_n(shared, layout_.inputs_at, 0.0f);
  convolve(seat, key_head, sequence, segment);
  const DeltaTokens tokens = tokens_of(key_head, segment, /*slice=*/0);
  kernels_.delta.compare_keys(tokens, shared);

  for (int token = 0; token < segment.rows; ++token) {
    DeltaWeights* const weights = &tokens.weights_of(token);
    // The first head's weights hold the whole group's products, so it comes last.
    for (int member = layout_.group - 1; member >= 0; --member) {
      apply_gates(rule_.head_of(key_head, member), segment.first_row + token, segment.first_slot + token,
                  weights[0], decays_in(shared, member), weights[member]);
    }
  }
  if (segment.first_slot + segment.rows < kBlockKeys) return;
  for (int member = 0; member < layout_.group; ++member) {
    Decays& decays = decays_in(shared, member);
    std::fill_n(decays.left_at_end.of_updates[0], kBlockKeys, 1.0f);
    kernels_.delta.decay(decays.logarithms, kBlockKeys - 1, decays.left_at_end, decays.left_at_end);
  }
}

void DeltaRule::Stages::recur(int seat, int key_head, const Sequence& sequence, int slice) const {
  auto slice_in = [&](int block) {
    float* const stored = stored_block(sequence, key_head, block);
    return stored ? stored + layout_.slices_at + slice * layout_.slice_floats : seats_floats(seat);
  };
  // A lone token waits for memory. The thread is likely to take the next slice, and so prefetches it.
  const int64_t ahead = sequence.rows == 1 ? layout_.slice_floats * kFloatBytes : 0;

  for (int number = 0; number < most_segments(sequence); ++number) {
    const Segment segment = segment_of(sequence, number);
    if (segment.rows == 0) return;
    const DeltaTokens tokens = tokens_of(key_head, segment, slice);
    float* const current = slice_in(segment.block);
    if (segment.first_slot == 0 && segment.block == 0) {
      std::fill_n(current, layout_.padded_key * kLineFloats, 0.0f);
    } else if (segment.first_slot == 0) {
      float* const before = shared_part(sequence, key_head, segment.block - 1);
      const Decays& decays = decays_in(before, slice * kLineFloats / layout_.padded_value);
      kernels_.delta.fold(slice_in(segment.block - 1), before, decays.left_at_end, layout_.padded_key,
                          current);
    }
    kernels_.delta.recur(tokens, current, ahead);
  }
}

// Applies the norm and the gate to a group's results.
void DeltaRule::Stages::write_result(int seat, int row, int key_head) const {
  const int size = settings_.out.size;
  float* result = token_at(key_head, row) + 2 * layout_.padded_key;
  float* const gates = seats_floats(seat);  // copies, since the kernel takes whole vectors
  float* const gated = gates + layout_.padded_value;
  prefetch_range(result, layout_.group * layout_.padded_value * kFloatBytes);
  for (int member = 0; member < layout_.group; ++member, result += layout_.padded_value) {
    const int head = rule_.head_of(key_head, member);
    std::copy_n(input(settings_.gates, row, head, size), size, gates);
    settings_.norm.apply(kernels_, result, gated);
    kernels_.gate(gates, gated, size, {.activation = Activation::silu}, gated);
    std::copy_n(gated, size, settings_.out.in(pass_.buffers, head).floats(row));
  }
}

DeltaRule::DeltaRule(DeltaSettings settings)
    : settings_(std::move(settings)),
      layout_(settings_),
      convolution_(convolution_by_key_head()),
      k_norm_(norm_to_length(settings_.key_size, /*is_over_root_of_size=*/false)),
      q_norm_(norm_to_length(settings_.key_size, /*is_over_root_of_size=*/true)) {}

int DeltaRule::head_of(int key_head, int member) const {
  return settings_.heads_alternate ? member * layout_.key_heads + key_head
                                   : key_head * layout_.group + member;
}

std::vector<float> DeltaRule::convolution_by_key_head() const {
  const int key_size = settings_.key_size;
  const int value_size = settings_.out.size;
  const int all_keys = layout_.key_heads * key_size;
  std::vector<float> weights(size_t(layout_.key_heads * settings_.taps * layout_.channels));
  float* to = weights.data();
  for (int key_head = 0; key_head < layout_.key_heads; ++key_head) {
    for (int tap = 0; tap < settings_.taps; ++tap) {
      const float* const q = &settings_.convolution[tap * (2 * all_keys + settings_.out.heads * value_size)];
      const float* const k = q + all_keys;
      const float* const v = k + all_keys;
      to = copy_padded(q + key_head * key_size, key_size, to);
      to = copy_padded(k + key_head * key_size, key_size, to);
      for (int member = 0; member < layout_.group; ++member)
        to = copy_padded(v + head_of(key_head, member) * value_size, value_size, to);
    }
  }
  return weights;
}

// The indices of the first two stages go key head by key head, so that a thread gets those on its node.
void DeltaRule::append(Program& program, Pass& pass) const {
  const Stages& stages = program.make<Stages>(*this, program, pass);
  const int key_heads = layout_.key_heads;
  const int sequences = int(pass.sequences.size());
  const Sequence* const listed = pass.sequences.data();
  auto threads_for = [&](int64_t floats_each) {
    return pass.knobs.threads_for(pass.rows() * key_heads * floats_each * kFloatBytes);
  };

  int segments = 0;
  for (const Sequence& sequence : pass.sequences) segments = std::max(segments, most_segments(sequence));
  auto weigh = [&stages, listed, sequences, segments](int seat, int index) {
    const Sequence& sequence = listed[index % sequences];
    stages.weigh(seat, index / sequences / segments, sequence,
                 segment_of(sequence, index / sequences % segments));
  };
  append_loop(program, "delta weights", key_heads * segments * sequences, threads_for(layout_.inputs_at),
              weigh);

  const int slices = layout_.slices;
  auto recur = [&stages, listed, sequences, slices](int seat, int index) {
    stages.recur(seat, index / slices / sequences, listed[index / slices % sequences], index % slices);
  };
  append_loop(program, "delta rule", key_heads * sequences * slices,
              threads_for(slices * layout_.slice_floats), recur);

  auto write_result = [&stages, key_heads](int seat, int index) {
    stages.write_result(seat, index / key_heads, index % key_heads);
  };
  // As if each value were a line to read, since they come fresh from other cores.
  append_loop(program, "delta norm", pass.rows() * key_heads, threads_for(slices * kLineFloats * kLineFloats),
              write_result);
}

std::optional<StateShape> DeltaRule::state_shape() const {
  // With a window of two, the first token of a block needs the block before.
  return StateShape{.heads = layout_.key_heads,
                    .window = 2,
                    .block_bytes = layout_.block_floats * kFloatBytes,
                    .is_recurrent = true};
}

int64_t DeltaRule::scratch_per_row() const {
  return layout_.key_heads * (layout_.token_floats + ceil_div(layout_.inputs_at, kBlockKeys)) * kFloatBytes;
}

}  // namespace intelgemm
