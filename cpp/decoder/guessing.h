// The loop in which a drafter's network guesses the next tokens of several texts. A *round* is one pass, and
// gives each text that is still in the loop one more guess.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "decoder/network.h"
#include "decoder/sampler.h"

namespace intelgemm {

// A guess is right with the chance sigmoid(slope * margin + bias), if those before it are.
struct Odds {
  float slope = 0;
  float bias = 0;
};

// One text's part in the loop.
struct Draft {
  Cache* cache = nullptr;
  std::vector<int32_t> tokens = {};  // that the first round runs
  Sampler* sampler = nullptr;        // the model's own, so that the guesses have its noise
  int position = 0;                  // of the first guess
  // Guess k is made only if those before it are all right with at least chance k. It may be empty.
  std::vector<float> least_chances = {};
};

// For a drafter that reads the model's hidden states, and in further rounds its own estimates of them.
struct HiddenStates {
  const float* rows = nullptr;  // one for each token of the first round
  size_t input = 0;             // of the network
  size_t output = 0;
  int width = 0;
};

ForwardBatch first_round_of(const std::vector<Draft>& drafts);

// Returns each draft's guesses. Its cache gains its tokens, and all guesses but the last. If some logits are
// not finite it returns nothing, and the caches are of no use.
std::optional<std::vector<std::vector<Guess>>> guess(const Network& network, const std::vector<Draft>& drafts,
                                                     Odds odds, const std::optional<HiddenStates>& hidden,
                                                     void (*between_passes)());

}  // namespace intelgemm
