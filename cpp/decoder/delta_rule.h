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

 private:
  class Head;

  // Where things lie in one head's block, in floats. In order, it has:
  //
  //   [key channel][stride]          that row of S, and then that channel of each token's k
  //   [token][padded_value]          u
  //   [token]                        the logarithm of the decay since the block's start
  //   [taps - 1 + token][channels]   the convolution's inputs, of which the first are from the block before
  struct Layout {
    explicit Layout(const DeltaSettings& settings);

    int padded_key;  // both reach to whole lines
    int padded_value;
    int channels;  // of one head's q, k and v, each padded
    int stride;
    int updates_at;
    int log_decays_at;
    int inputs_at;
    int block_floats;
  };

  const DeltaSettings settings_;
  const int key_heads_;
  const Layout layout_;
  const Norm unit_length_;  // gives q and k a length of one
};

}  // namespace intelgemm
