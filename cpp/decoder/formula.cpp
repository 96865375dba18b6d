#include "decoder/formula.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/assert.h"
#include "decoder/key_format.h"
#include "program/program.h"
#include "schedule/knobs.h"

namespace intelgemm {
namespace {

constexpr int kAtOnce = 256;  // the kernels take whole vectors, so values go through arrays of this size

// From x0 y0 x1 y1 ... to x0 x1 ... y0 y1 ...
void deinterleave(float* x, int pairs) {
  float halves[kMaxHeadSize];
  for (int i = 0; i < pairs; ++i) {
    halves[i] = x[2 * i];
    halves[pairs + i] = x[2 * i + 1];
  }
  std::copy_n(halves, 2 * pairs, x);
}

void add(float* x, const float* addends, int count) {
  for (int i = 0; i < count; ++i) x[i] += addends[i];
}

void scale(float* x, int count, float factor) {
  for (int i = 0; i < count; ++i) x[i] *= factor;
}

void centre(float* x, int count) {
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += x[i];
  const float mean = sum / count;
  for (int i = 0; i < count; ++i) x[i] -= mean;
}

// tanh(y) = 1 - 2 / (e^2y + 1). A NaN stays one, which the exponential would not see to.
void soft_cap(const Kernels& kernels, float* values, int count, float cap) {
  alignas(kLine) float capped[kAtOnce] = {};
  const float factor = 2 / cap;
  for (int first = 0; first < count; first += kAtOnce) {
    float* const x = values + first;
    const int size = std::min(count - first, kAtOnce);
    for (int i = 0; i < size; ++i) capped[i] = x[i] * factor;
    kernels.exponentials(capped, size);
    for (int i = 0; i < size; ++i) capped[i] = cap * (1 - 2 / (capped[i] + 1));
    for (int i = 0; i < size; ++i) x[i] = std::isnan(x[i]) ? x[i] : capped[i];
  }
}

void gate(const Kernels& kernels, float* x, const float* gates, int count, Activation activation) {
  alignas(kLine) float some_gates[kAtOnce] = {};
  alignas(kLine) float some_values[kAtOnce] = {};
  for (int first = 0; first < count; first += kAtOnce) {
    const int size = std::min(count - first, kAtOnce);
    std::copy_n(gates + first, size, some_gates);
    std::copy_n(x + first, size, some_values);
    kernels.gate(some_gates, some_values, size, {.activation = activation}, some_values);
    std::copy_n(some_values, size, x + first);
  }
}

}  // namespace

int Formula::size() const {
  int total = 0;
  for (const Place& piece : pieces) total += piece.size;
  return total;
}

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
        deinterleave(part, operand.size / 2);
        [[fallthrough]];
      case Operation::Kind::rope:
        kernels.attention.turn(part, operand.in(buffers).floats(row), operand.size / 2);
        break;
      case Operation::Kind::add:
        add(out, operand.in(buffers, head).floats(row), size);
        break;
      case Operation::Kind::scale:
        scale(out, size, operation.number);
        break;
      case Operation::Kind::soft_cap:
        soft_cap(kernels, out, size, operation.number);
        break;
      case Operation::Kind::gate:
        gate(kernels, out, operand.in(buffers, head).floats(row), size, operation.activation);
        break;
      case Operation::Kind::centre:
        centre(out, size);
        break;
      case Operation::Kind::shift:
        add(out, operation.norm.weights.data(), size);
        break;
    }
  }
}

void Formula::rehearse(const View* buffers) const {
  for (const Place& piece : pieces) __builtin_prefetch(buffers + piece.buffer);
  for (const Operation& operation : operations) {
    __builtin_prefetch(buffers + operation.operand.buffer);
    Lines(operation.norm.weights).fetch();
  }
}

NormedRows::NormedRows(const Formula& formula)
    : place_(formula.pieces.at(0)), norm_(formula.operations.empty() ? Norm() : formula.operations[0].norm) {
  INTELGEMM_ASSERT(formula.pieces.size() == 1);
  INTELGEMM_ASSERT(formula.operations.size() == (norm_.size() > 0 ? 1 : 0));
}

Elementwise::Elementwise(Formula formula, Place output) : formula_(std::move(formula)), output_(output) {}

void Elementwise::append(Program& program, Pass& pass) const {
  const int count = pass.at(output_).rows * output_.heads;
  if (count == 0) return;  // no logits are wanted
  auto evaluate = [this, &kernels = *pass.knobs.kernels, buffers = pass.buffers](int /*seat*/, int index) {
    const int row = index / output_.heads;
    const int head = index % output_.heads;
    formula_.evaluate(kernels, buffers, row, head, output_.in(buffers, head).floats(row));
  };
  const int64_t bytes = int64_t(count) * output_.size * kFloatBytes;
  append_loop(program, "elementwise", count, pass.knobs.threads_for(bytes), evaluate);
}

}  // namespace intelgemm
