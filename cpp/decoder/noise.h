// The noise that turns a choice of the highest score into a draw. If each logit gets the temperature times an
// independent Gumbel value, then a token wins with its softmax probability.
//
// The values depend only on the seed, the position in the text and the token. So a drafter can know them,
// and two models whose logits are close draw the same token.
#pragma once

#include <cmath>
#include <cstdint>

namespace intelgemm {

constexpr int kPieceTokens = 256;

// The noise of one piece of the vocabulary. A Gumbel value is minus the logarithm of an exponential *wait*.
// The shortest wait is drawn first, and the others are that plus a wait of their own. They are independent
// all the same, and a piece that cannot win costs only one of them.
class PieceNoise {
 public:
  PieceNoise() = default;
  PieceNoise(uint64_t seed, int position, int piece)
      : key_(mixed(mixed(mixed(seed) + uint64_t(position)) + uint64_t(piece))),
        shortest_wait_(wait_of(key_) / kPieceTokens),
        highest_(-std::log(shortest_wait_)) {}

  double highest() const { return highest_; }

  // `place` is the token's within the piece.
  double of(int place) const {
    if (uint64_t(place) == key_ % kPieceTokens) return highest_;
    return -std::log(shortest_wait_ + wait_of(mixed(key_ + uint64_t(place))));
  }

 private:
  // SplitMix64's step and output function.
  static uint64_t mixed(uint64_t bits) {
    bits += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }

  // It takes the top 52 bits.
  static double wait_of(uint64_t bits) { return -std::log((double(bits >> 12) + 0.5) * 0x1p-52); }

  uint64_t key_ = 0;
  double shortest_wait_ = 1;
  double highest_ = 0;
};

}  // namespace intelgemm
