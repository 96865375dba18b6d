// The steps that start from nothing but a row's token or its position.
#pragma once

#include "decoder/step.h"

namespace intelgemm {

class TokenEmbedding final : public Step {
 public:
  TokenEmbedding(ConstView table, Place output) : table_(table), output_(output) {}
  void append(Program& program, Pass& pass) const override;

 private:
  const ConstView table_;
  const Place output_;
};

// Rotary position embedding, or RoPE: pair i of a query or a key is turned by its position times frequency i.
// This step writes each row's *turns*, which are the cosines and then the sines.
class RotaryEmbedding final : public Step {
 public:
  RotaryEmbedding(std::vector<float> frequencies, float factor, Place output)
      : frequencies_(std::move(frequencies)), factor_(factor), output_(output) {}
  void append(Program& program, Pass& pass) const override;

 private:
  void turns_at(int position, float* out) const;

  const std::vector<float> frequencies_;  // from 0 to 64
  const float factor_;                    // of every cosine and sine
  const Place output_;
};

}  // namespace intelgemm
