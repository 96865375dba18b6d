#include "decoder/embeddings.h"

#include <algorithm>
#include <utility>

#include "program/program.h"
#include "schedule/knobs.h"

namespace intelgemm {

TokenEmbedding::TokenEmbedding(ConstView table, Place output, const float* scales)
    : table_(table), output_(output), scales_(scales) {}

void TokenEmbedding::append(Program& program, Pass& pass) const {
  const View out = pass.at(output_);
  auto embed_row = [this, &pass, out](int /*seat*/, int row) {
    embed(*pass.knobs.kernels, pass.tokens[row], out.floats(row));
  };
  append_loop(program, "embed", out.rows, pass.knobs.threads_for(out.rows * out.stride), embed_row);
}

void TokenEmbedding::embed(const Kernels& kernels, int32_t token, float* out) const {
  const uint8_t* const values = table_.at(token);
  const int size = output_.size;
  if (!scales_) {
    kernels.widen(values, table_.dtype, size, out);
    return;
  }
  const float* const scales = scales_ + (values - table_.data) / kEmbeddingGroup;
  for (int i = 0; i < size; ++i) out[i] = int8_t(values[i]) * scales[i / kEmbeddingGroup];
}

RotaryEmbedding::RotaryEmbedding(std::vector<float> frequencies, std::vector<float> factors, int period,
                                 Place output, int ahead)
    : frequencies_(std::move(frequencies)),
      factors_(std::move(factors)),
      period_(period),
      output_(output),
      ahead_(ahead) {}

void RotaryEmbedding::append(Program& program, Pass& pass) const {
  constexpr int64_t kBytesPerPair = 256;  // that take as long to read as a pair takes to compute
  const View out = pass.at(output_);
  auto write_row = [this, &pass, out](int /*seat*/, int row) {
    write_cos_sin(pass.position_of(row) + ahead_, out.floats(row));
  };
  const int threads = pass.knobs.threads_for(out.rows * kBytesPerPair * out.columns / 2);
  append_loop(program, "rope table", out.rows, threads, write_row);
}

// The cosine and the sine are our own, since C libraries differ in the last bit.
void RotaryEmbedding::write_cos_sin(int position, float* out) const {
  constexpr double kPi = 3.14159265358979323846;
  constexpr int kTerms = 7;  // of Taylor's series, which is then good to 1e-10
  const size_t pairs = frequencies_.size();
  const float size = factors_[std::min(size_t(position / period_), factors_.size() - 1)];
  for (size_t i = 0; i < pairs; ++i) {
    // Each multiple of pi only flips the signs, and leaves x within a right angle of zero.
    const double angle = double(position) * frequencies_[i];
    const auto multiples = int64_t(angle * (1 / kPi) + 0.5);
    const double x = angle - double(multiples) * kPi;
    const double factor = multiples % 2 ? -size : size;

    const double square = x * x;
    double cosine = 1;
    double sine_over_x = 1;
    for (int term = kTerms; term > 0; --term) {
      cosine = 1 - square * cosine * (1.0 / (2 * term * (2 * term - 1)));
      sine_over_x = 1 - square * sine_over_x * (1.0 / (2 * term * (2 * term + 1)));
    }
    out[i] = float(factor * cosine);
    out[pairs + i] = float(factor * x * sine_over_x);
  }
}

}  // namespace intelgemm
