#include "decoder/formula.h"

#include <numeric>

#include "program/loop.h"

namespace intelgemm {
namespace {

constexpr int kPiece = 256;  // the kernels take whole vectors, so values go through arrays of this size

void part_neighbours(float* x, int pairs) {
  float parted[kMaxHeadSize];
  for (int i = 0; i < pairs; ++i) {
    parted[i] = x[2 * i];
    parted[pairs + i] = x[2 * i + 1];
  }
  std::copy_n(parted, 2 * pairs, x);
}

// tanh(y) = 1 - 2 / (e^2y + 1). A NaN stays one, which the exponential would not see to.
void soft_cap(const Kernels& kernels, float* x, int count, float cap) {
  alignas(kLine) float powers[kPiece] = {};
  const float factor = 2 / cap;
  for (; count > 0; count -= kPiece, x += kPiece) {
    const int some = std::min(count, kPiece);
    for (int i = 0; i < some; ++i) powers[i] = x[i] * factor;
    kernels.exponentials(powers, some);
    for (int i = 0; i < some; ++i) powers[i] = cap * (1 - 2 / (powers[i] + 1));
    for (int i = 0; i < some; ++i) x[i] = x[i] == x[i] ? powers[i] : x[i];
  }
}

void gate(const Kernels& kernels, float* x, const float* gates, int count, Activation activation) {
  alignas(kLine) float pieces[2][kPiece] = {};
  for (int at = 0; at < count; at += kPiece) {
    const int some = std::min(count - at, kPiece);
    std::copy_n(gates + at, some, pieces[0]);
    std::copy_n(x + at, some, pieces[1]);
    kernels.gate(pieces[0], pieces[1], some, {activation}, pieces[1]);
    std::copy_n(pieces[1], some, x + at);
  }
}

}  // namespace

void Formula::evaluate(const Kernels& kernels, const View* buffers, int row, int head, float* out) const {
  int size = 0;
  for (const Place& piece : pieces) {
    const float* const values = piece.in(buffers, head).floats(row);
    if (values != out) std::copy_n(values, piece.size, out + size);
    size += piece.size;
  }
  for (const Operation& operation : operations) {
    float* const part = out + operation.first;
    const Place& operand = operation.operand;
    switch (operation.kind) {
      case Operation::Kind::norm:
        operation.norm.apply(kernels, part, part);
        break;
      case Operation::Kind::rope_neighbours:
        part_neighbours(part, operand.size / 2);
        [[fallthrough]];
      case Operation::Kind::rope:
        kernels.attention.turn(part, operand.in(buffers).floats(row), operand.size / 2);
        break;
      case Operation::Kind::add:
        std::transform(out, out + size, operand.in(buffers, head).floats(row), out, std::plus());
        break;
      case Operation::Kind::scale:
        std::transform(out, out + size, out, [factor = operation.number](float x) { return x * factor; });
        break;
      case Operation::Kind::soft_cap:
        soft_cap(kernels, out, size, operation.number);
        break;
      case Operation::Kind::gate:
        gate(kernels, out, operand.in(buffers, head).floats(row), size, Activation(operation.first));
        break;
      case Operation::Kind::centre:
        std::transform(
            out, out + size, out,
            [mean = std::accumulate(out, out + size, 0.0f) / float(size)](float x) { return x - mean; });
        break;
      case Operation::Kind::shift:
        std::transform(out, out + size, operation.norm.weights.data(), out, std::plus());
        break;
    }
  }
}

void Elementwise::append(Program& program, Pass& pass) const {
  const int count = pass.at(output_).rows * output_.heads;
  if (count == 0) return;
  const int64_t bytes = int64_t(count) * output_.size * int64_t(sizeof(float));
  append_loop(program, "elementwise", count, pass.knobs.threads_for(bytes),
              [this, &kernels = *pass.knobs.kernels, buffers = pass.buffers](int, int index) {
                const int row = index / output_.heads, head = index % output_.heads;
                formula_.evaluate(kernels, buffers, row, head, output_.in(buffers, head).floats(row));
              });
}

void Sample::append(Program& program, Pass& pass) const {
  const int heads = formula_.pieces.at(0).heads;
  append_loop(program, "sample", pass.rows() * heads, 1, [this, &pass, heads](int, int index) {
    formula_.evaluate(*pass.knobs.kernels, pass.buffers, index / heads, index % heads,
                      out_ + index * formula_.size());
  });
}

}  // namespace intelgemm
