// The steps that start from nothing but a row's token or its position.
#pragma once

#include <cstdint>
#include <vector>

#include "base/view.h"
#include "decoder/step.h"
#include "kernels/kernels.h"

namespace intelgemm {

constexpr int kEmbeddingGroup = 32;  // the values of an int8 table that share a scale

// Copies each token's row of a table, as floats.
class TokenEmbedding final : public Step {
 public:
  // Only a table of int8 has `scales`. The caller keeps both alive.
  TokenEmbedding(ConstView table, Place output, const float* scales = nullptr);

  void append(Program& program, Pass& pass) const override;

 private:
  void embed(const Kernels& kernels, int32_t token, float* out) const;

  const ConstView table_;
  const Place output_;
  const float* const scales_;
};

// Rotary position embedding, or RoPE, rotates pair i of a query or a key by its position times frequency i.
// This step writes the table for that: each row's cosines, and then its sines.
class RotaryEmbedding final : public Step {
 public:
  // The frequencies are from 0 to 64. Each of the `factors` multiplies the cosines and sines of `period`
  // positions in turn, and the last those of all the rest. `ahead` is added to each row's position.
  RotaryEmbedding(std::vector<float> frequencies, std::vector<float> factors, int period, Place output,
                  int ahead = 0);

  void append(Program& program, Pass& pass) const override;

 private:
  void write_cos_sin(int position, float* out) const;

  const std::vector<float> frequencies_;
  const std::vector<float> factors_;
  const int period_;
  const Place output_;
  const int ahead_;
};

}  // namespace intelgemm
