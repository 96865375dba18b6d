// A *formula* computes one head of one row. It joins some pieces, and applies small operations to them in
// order. A step that can do so evaluates its inputs' formulas itself. Any other is an Elementwise step.
#pragma once

#include <numeric>

#include "decoder/step.h"

namespace intelgemm {

struct Operation {
  enum class Kind : uint8_t {
    norm,             // of as many values as `norm` has weights
    rope,             // by the cosines and sines in `operand`; a pair's values lie half their number apart
    rope_neighbours,  // the same for pairs that are neighbours, and which end up as in `rope`
    add,              // `operand`
    scale,            // by `number`
    soft_cap,         // number * tanh(x / number)
    gate,             // times activation(`operand`); `first` is the activation
    centre,           // less the mean
    shift,            // plus the weights in `norm`
  };
  Kind kind;
  int first = 0;  // the head's first value that a norm or RoPE applies to
  float number = 0;
  Place operand = {};
  Norm norm = {};
};
constexpr const char* kOperationNames[] = {"norm",     "rope", "rope_neighbours", "add",  "scale",
                                           "soft_cap", "gate", "centre",          "shift"};

constexpr int kAtOnce = 256;  // the kernels take whole vectors, so values go through arrays of this size

inline void part_neighbours(float* x, int pairs) {
  float parted[kMaxHeadSize];
  for (int i = 0; i < pairs; ++i) {
    parted[i] = x[2 * i];
    parted[pairs + i] = x[2 * i + 1];
  }
  std::copy_n(parted, 2 * pairs, x);
}

// tanh(y) = 1 - 2 / (e^2y + 1). A NaN stays one, which the exponential would not see to.
inline void soft_cap(const Kernels& kernels, float* x, int count, float cap) {
  alignas(kLine) float powers[kAtOnce] = {};
  const float factor = 2 / cap;
  for (; count > 0; count -= kAtOnce, x += kAtOnce) {
    const int some = std::min(count, kAtOnce);
    for (int i = 0; i < some; ++i) powers[i] = x[i] * factor;
    kernels.exponentials(powers, some);
    for (int i = 0; i < some; ++i) powers[i] = cap * (1 - 2 / (powers[i] + 1));
    for (int i = 0; i < some; ++i) x[i] = x[i] == x[i] ? powers[i] : x[i];
  }
}

inline void gate(const Kernels& kernels, float* x, const float* gates, int count, Activation activation) {
  alignas(kLine) float pieces[2][kAtOnce] = {};
  for (int at = 0; at < count; at += kAtOnce) {
    const int some = std::min(count - at, kAtOnce);
    std::copy_n(gates + at, some, pieces[0]);
    std::copy_n(x + at, some, pieces[1]);
    kernels.gate(pieces[0], pieces[1], some, {activation}, pieces[1]);
    std::copy_n(pieces[1], some, x + at);
  }
}

struct Formula {
  std::vector<Place> pieces;
  std::vector<Operation> operations = {};

  int size() const {
    int total = 0;
    for (const Place& piece : pieces) total += piece.size;
    return total;
  }
  // `out` may be the only piece.
  void evaluate(const Kernels& kernels, const View* buffers, int row, int head, float* out) const {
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
        case Operation::Kind::centre: {
          const float mean = std::accumulate(out, out + size, 0.0f) / size;
          for (int i = 0; i < size; ++i) out[i] -= mean;
        } break;
        case Operation::Kind::shift:
          std::transform(out, out + size, operation.norm.weights.data(), out, std::plus());
          break;
      }
    }
  }

  // Its lists, which the weights have pushed out of the caches since the last token.
  void prefetch() const {
    Lines(pieces).fetch();
    Lines(operations).fetch();
  }
  void prefetch_values(const View* buffers, int row, int head) const {
    for (const Place& it : pieces) prefetch_range(it.in(buffers, head).at(row), it.size * kFloatBytes);
  }
  // Its lists, and all that they lead to but the values.
  void rehearse(const View* buffers) const {
    for (const Place& piece : pieces) __builtin_prefetch(buffers + piece.buffer);
    for (const Operation& operation : operations) {
      __builtin_prefetch(buffers + operation.operand.buffer);
      Lines(operation.norm.weights).fetch();
    }
  }
};

// The formulas that a multiply evaluates as it quantizes its rows: one piece, and at most a norm of it.
class NormedRows {
 public:
  NormedRows(const Formula& formula)
      : place_(formula.pieces.at(0)),
        norm_(formula.operations.empty() ? Norm() : formula.operations[0].norm) {
    INTELGEMM_ASSERT(formula.pieces.size() == 1 && formula.operations.size() == (norm_.size() > 0));
  }
  Rows in(const Pass& pass) const { return Rows::normed(pass.at(place_), norm_); }

 private:
  const Place place_;
  const Norm norm_;
};

class Elementwise final : public Step {
 public:
  Elementwise(Formula formula, Place output) : formula_(std::move(formula)), output_(output) {}
  void append(Program& program, Pass& pass) const override {
    const int count = pass.at(output_).rows * output_.heads;
    if (count == 0) return;
    const int64_t bytes = int64_t(count) * output_.size * kFloatBytes;
    append_loop(program, "elementwise", count, pass.knobs.threads_for(bytes),
                [this, &kernels = *pass.knobs.kernels, buffers = pass.buffers](int, int index) {
                  const int row = index / output_.heads, head = index % output_.heads;
                  formula_.evaluate(kernels, buffers, row, head, output_.in(buffers, head).floats(row));
                });
  }

 private:
  const Formula formula_;
  const Place output_;
};

// Copies each row's heads out of the network, so that Python can look at them. It changes nothing.
class Sample final : public Step {
 public:
  Sample(Formula formula, float* out) : formula_(std::move(formula)), out_(out) {}
  void append(Program& program, Pass& pass) const override {
    const int heads = formula_.pieces.at(0).heads;
    append_loop(program, "sample", pass.rows() * heads, 1, [this, &pass, heads](int, int index) {
      formula_.evaluate(*pass.knobs.kernels, pass.buffers, index / heads, index % heads,
                        out_ + index * formula_.size());
    });
  }

 private:
  const Formula formula_;
  float* const out_;
};

}  // namespace intelgemm
