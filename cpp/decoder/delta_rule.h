// The gated delta rule, with the convolution before it and the gated norm after it.
//
// Each head remembers a matrix S. A token with the key k, the value v and the query q does this, with a decay
// and a strength between 0 and 1:
//
//   S = decay * S;  u = strength * (v - k S);  S = S + k' u;  result = q S
//
// S is never updated in place. A block holds S as it was at the block's start, and each later token's k and
// *update* u. So a token only reads S, and a sequence can go on from any position of a block that it still
// has. Blocks start at fixed positions, so the bits do not depend on how a prompt is cut.
//
// It takes three stages. The first finds, for each key head, how much of the block goes into each token. In
// the second the columns of S are independent, so it shares them out in *slices* of a line. The third norms.
#pragma once

#include <optional>
#include <vector>

#include "decoder/state.h"
#include "decoder/step.h"
#include "ops/rows.h"

namespace intelgemm {

struct DeltaSettings {
  // Each is cut evenly into the heads that it has. q and k have one for each key head.
  Place q = {};
  Place k = {};
  Place v = {};
  Place gates = {};      // of the result
  Place strengths = {};  // before their sigmoid
  Place rates = {};      // of the decay
  Place out = {};
  int key_size = 0;
  bool heads_alternate = false;  // head h reads key head h % their number; otherwise neighbours share one
  int taps = 0;
  std::vector<float> convolution = {};  // [taps][channel], over all of q, then k, then v
  // decay = exp(decay_factor * softplus(rate + rate_bias)), for each head
  std::vector<float> decay_factors = {};
  std::vector<float> rate_biases = {};
  Norm norm = {};  // of the result
};

class DeltaRule final : public Step {
 public:
  explicit DeltaRule(DeltaSettings settings);

  void append(Program& program, Pass& pass) const override;
  bool follows_sequences() const override { return true; }
  std::optional<StateShape> state_shape() const override;
  int64_t scratch_per_row() const override;

 private:
  class Stages;

  // Sizes and places, in floats. The heads that read one key head are its *group*. A key head's block has:
  //
  //   [key channel][slot]                   each token's k
  //   [head of the group]                   its Decays
  //   [taps - 1 + slot][channels]           the convolution's inputs, from the end of the block before on
  //   [head of the group][slice][row][16]   the rows of S, and then each token's u
  //
  // The first two are its *shared part*, which all the slices read. While a pass runs, a token has its
  // convolved channels for each key head, and then DeltaWeights for each head of the group.
  struct Layout {
    explicit Layout(const DeltaSettings& settings);

    int key_heads;
    int group;
    int padded_key;  // both reach to whole lines
    int padded_value;
    int channels;  // of q, k and the group's v, each padded
    int slices;    // of the whole group
    int slice_floats;
    int decays_at;
    int inputs_at;
    int slices_at;
    int block_floats;
    int token_floats;
  };

  int head_of(int key_head, int member) const;
  std::vector<float> convolution_by_key_head() const;

  const DeltaSettings settings_;
  const Layout layout_;
  const std::vector<float> convolution_;  // [key head][tap][channels]
  const Norm k_norm_;
  const Norm q_norm_;
};

}  // namespace intelgemm
