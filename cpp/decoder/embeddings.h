// The steps that start from nothing but a row's token or its position.
#pragma once

#include "decoder/step.h"

namespace intelgemm {

// A table of int8 has a scale for each kEmbeddingGroup values.
constexpr int kEmbeddingGroup = 32;
class TokenEmbedding final : public Step {
 public:
  TokenEmbedding(ConstView table, Place output, const float* scales = nullptr)
      : table_(table), output_(output), scales_(scales) {}

  void append(Program& program, Pass& pass) const override {
    const View out = pass.at(output_);
    auto embed = [this, &pass, out](int, int row) {
      const uint8_t* const values = table_.at(pass.tokens[row]);
      if (!scales_) return pass.knobs.kernels->widen(values, table_.dtype, out.columns, out.floats(row));
      const float* const scales = scales_ + (values - table_.data) / kEmbeddingGroup;
      float* const to = out.floats(row);
      for (int i = 0; i < out.columns; ++i) to[i] = int8_t(values[i]) * scales[i / kEmbeddingGroup];
    };
    append_loop(program, "embed", out.rows, pass.knobs.threads_for(out.rows * out.stride), embed);
  }

 private:
  const ConstView table_;
  const Place output_;
  const float* const scales_;
};

// Rotary position embedding, or RoPE: pair i of a query or a key is turned by its position times frequency i.
// This step writes each row's *turns*, which are the cosines and then the sines.
class RotaryEmbedding final : public Step {
 public:
  RotaryEmbedding(std::vector<float> frequencies, float factor, Place output)
      : frequencies_(std::move(frequencies)), factor_(factor), output_(output) {}

  void append(Program& program, Pass& pass) const override {
    constexpr int64_t kBytesAPair = 256;  // that take as long to read as a pair takes to compute
    const View out = pass.at(output_);
    append_loop(program, "turns", out.rows, pass.knobs.threads_for(out.rows * kBytesAPair * out.columns / 2),
                [this, &pass, out](int, int row) { turns_at(pass.position_of(row), out.floats(row)); });
  }

 private:
  // The cosine and the sine are our own, since C libraries differ in the last bit.
  void turns_at(int position, float* out) const {
    constexpr double kPi = 3.14159265358979323846;
    const size_t pairs = frequencies_.size();
    for (size_t i = 0; i < pairs; ++i) {
      const double angle = double(position) * frequencies_[i];
      const auto half_turns = int64_t(angle * (1 / kPi) + 0.5);
      const double rest = angle - double(half_turns) * kPi, square = rest * rest;
      double cosine = 1, sine = 1;
      for (int term = 7; term > 0; --term) {  // Taylor's series, good to 1e-10
        cosine = 1 - square * cosine * (1.0 / (2 * term * (2 * term - 1)));
        sine = 1 - square * sine * (1.0 / (2 * term * (2 * term + 1)));
      }
      const double size = half_turns % 2 ? -factor_ : factor_;
      out[i] = float(size * cosine);
      out[pairs + i] = float(size * rest * sine);
    }
  }

  const std::vector<float> frequencies_;  // from 0 to 64
  const float factor_;                    // of every cosine and sine
  const Place output_;
};

}  // namespace intelgemm
