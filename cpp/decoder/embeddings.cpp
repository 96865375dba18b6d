#include "decoder/embeddings.h"

#include "program/loop.h"

namespace intelgemm {

void TokenEmbedding::append(Program& program, Pass& pass) const {
  const View out = pass.at(output_);
  append_loop(program, out.rows, pass.knobs.threads_for(out.rows * out.stride),
              [this, &kernels = *pass.knobs.kernels, tokens = pass.tokens, out](int, int row) {
                kernels.widen(table_.at(tokens[row]), table_.dtype, out.columns, out.floats(row));
              });
}

void RotaryEmbedding::append(Program& program, Pass& pass) const {
  constexpr int64_t kBytesAPair = 256;  // that take as long to read as a pair takes to compute
  const View out = pass.at(output_);
  append_loop(program, out.rows, pass.knobs.threads_for(out.rows * kBytesAPair * out.columns / 2),
              [this, &pass, out](int, int row) {
                const Sequence& sequence = pass.sequence_of(row);
                turns_at(sequence.position + row - sequence.first_row, out.floats(row));
              });
}

// The cosine and the sine are our own, since C libraries differ in the last bit.
void RotaryEmbedding::turns_at(int position, float* out) const {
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

}  // namespace intelgemm
