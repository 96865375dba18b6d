// The gated delta rule, with the convolution before it and the gated norm after it.
//
// Each head remembers a matrix S. A token with the key k, the value v and the query q does this, with a decay
// and a strength between 0 and 1:
//
//   S = decay * S;  u = strength * (v - k S);  S = S + k' u;  result = q S
//
// S is never updated in place. A block holds S as it was at the block's start, and each later token's k and
// u. So a token only reads S, and a sequence can go on from any position of a block that it still has. Blocks
// start at fixed positions, so the bits do not depend on how a prompt is cut.
#pragma once

#include "decoder/step.h"

namespace intelgemm {

struct DeltaSettings {
  // Each is cut evenly into the heads that it has. q and k have one for each key head.
  Place q, k, v, gates, strengths, rates;
  Place out;
  int key_size;
  bool heads_alternate = false;  // head h reads key head h % their number; otherwise neighbours share one
  int taps = 0;
  std::vector<float> convolution = {};  // [taps][channel], over all of q, then k, then v
  // decay = exp(decay_factor * softplus(rate + rate_bias)), for each head
  std::vector<float> decay_factors = {}, rate_biases = {};
  Norm norm = {};
};

class DeltaRule final : public Step {
 public:
  explicit DeltaRule(DeltaSettings settings);
  void append(Program& program, Pass& pass) const override;
  // With a window of two, the first token of a block needs the block before.
  std::optional<KeysShape> state_shape() const override { return {{heads(), 2, block_bytes(), true}}; }

 private:
  class Head;
  int heads() const { return settings_.out.heads; }

  int64_t block_bytes() const { return block_floats_ * kFloatBytes; }

  const DeltaSettings settings_;
  const int key_heads_, key_room_, value_room_;  // the last two are whole lines
  const int channels_;                           // of one head's q, k and v, each with its room
  const int stride_;
  // A block has a row for each channel of a key: that of S, and then that channel of each token's k. Then
  // come each token's u, the logarithms of the decay since the block's start, and the convolution's inputs.
  // The first of those are from the block before.
  const int updates_at_, decays_at_, inputs_at_, block_floats_;
  Norm unit_length_;
};

}  // namespace intelgemm
