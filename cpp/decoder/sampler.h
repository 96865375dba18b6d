// Chooses the next token from its logits, on the team. Nothing here sorts the vocabulary.
//
// The vocabulary is cut into *pieces* of a fixed size. Each is summed alone, and the sums are added in order.
// So a seed gives the same tokens on any team.
#pragma once

#include <random>

#include "program/executor.h"
#include "schedule/knobs.h"

namespace intelgemm {

// They apply in this order, as in transformers.
struct SamplerSettings {
  float repetition_penalty;
  float temperature;  // 0 takes the likeliest token
  int top_k;          // all the tokens that tie with the last one stay too
  double top_p;
  uint64_t seed;
  float log_min_p = -100;  // of the least weight that stays, where the likeliest token weighs 1
};

class Sampler {
 public:
  Sampler(std::shared_ptr<Executor> executor, const LightKnobs& knobs, int vocabulary,
          const SamplerSettings& settings);

  // The repetition penalty applies to this token from now on.
  void note(int token);
  // It notes the token too.
  int choose(const float* logits);

 private:
  static constexpr int kPiece = 256;
  struct alignas(kLine) Piece {
    float logits[kPiece], weights[kPiece];
    int8_t is_seen[kPiece];
  };
  // The tokens whose logits are higher than this one, or the same with a lower index.
  struct Ahead {
    float logit;
    int token;
  };

  // Two logits, and how many are at least as high as each.
  struct Bounds {
    float low, high;
    int from_low, from_high;
  };

  template <class Body>
  void for_each_piece(const Body& body);
  void take(const float* logits, int piece);
  int likeliest() const;
  int count_from(float lowest);
  Bounds bounds_of_rank(int rank);
  float logit_of_rank(int rank);
  void weigh(int piece, float top);
  float weight_in(int piece, Ahead ahead) const;
  int draw(Ahead ahead, double total);
  int draw_from_nucleus(int likeliest);

  const std::shared_ptr<Executor> executor_;
  const LightKnobs knobs_;
  const int vocabulary_;
  const SamplerSettings settings_;
  std::mt19937_64 random_;
  std::vector<Piece> pieces_;
  // For each piece: its highest logit, one at random, and the weight of its tokens in the draw.
  std::vector<float> tops_, samples_, sums_;
  std::vector<float> between_;  // the logits between two bounds, in any order
  std::vector<int> counts_;
};

}  // namespace intelgemm
