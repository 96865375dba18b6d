// Chooses each token of one answer from its logits, on the team.
#pragma once

#include <cstdint>
#include <memory>

namespace intelgemm {

class Executor;
struct LightKnobs;

constexpr float kNoMinP = -100;  // a `log_min_p` up to this one leaves every token in

// They apply as in transformers: the penalty, the temperature, top-k, top-p and min-p.
struct SamplerSettings {
  float repetition_penalty = 1;
  float temperature = 1;  // 0 takes the likeliest token
  int top_k = INT32_MAX;  // all the tokens that tie with the last one stay too
  double top_p = 1;
  float log_min_p = kNoMinP;  // of the least weight that stays, where the likeliest token weighs 1
  uint64_t seed = 0;
};

struct Guess {
  int token = 0;
  float margin = 0;  // how far its logit led the next one, with their noise
};

// A `position` is that of the token in its text. With the seed, it decides the noise; see noise.h.
class Sampler {
 public:
  virtual ~Sampler() = default;

  // The repetition penalty applies to this token from now on.
  virtual void note(int token) = 0;
  // From now on this is added to the token's logit, after the repetition penalty.
  virtual void set_offset(int token, float offset) = 0;
  // Returns the next token, and notes it. A seed gives the same tokens on any team.
  virtual int choose(const float* logits, int position) = 0;
  // What it would choose from a drafter's logits, of which there are `count`. It notes nothing.
  virtual Guess guess(const float* logits, int count, int position) = 0;
};

std::unique_ptr<Sampler> make_sampler(std::shared_ptr<Executor> executor, const LightKnobs& knobs,
                                      int vocabulary, const SamplerSettings& settings);

}  // namespace intelgemm
