// A *formula* computes one head of one row. It joins some pieces, and applies small operations to them in
// order. A step that can do so evaluates its inputs' formulas itself. Any other is an Elementwise step.
#pragma once

#include <cstdint>
#include <vector>

#include "base/sizes.h"
#include "base/view.h"
#include "decoder/step.h"
#include "kernels/kernels.h"
#include "ops/rows.h"
#include "runtime/lines.h"

namespace intelgemm {

struct Operation {
  enum class Kind : uint8_t {
    norm,             // of as many values as `norm` has weights
    rope,             // by the cosines and sines in `operand`; a pair's values lie half their number apart
    rope_neighbours,  // the same for pairs that are neighbours, and which end up as in `rope`
    add,              // x + operand
    scale,            // x * number
    soft_cap,         // number * tanh(x / number)
    gate,             // x * activation(operand)
    centre,           // x less its mean
    shift,            // x + norm.weights
  };

  Kind kind = Kind::norm;
  Activation activation = Activation::silu;
  int first = 0;  // the head's first value that a norm or RoPE applies to
  float number = 0;
  Place operand = {};
  Norm norm = {};
};

// In the order of Operation::Kind.
constexpr const char* kOperationNames[] = {"norm",     "rope", "rope_neighbours", "add",  "scale",
                                           "soft_cap", "gate", "centre",          "shift"};

struct Formula {
  std::vector<Place> pieces = {};
  std::vector<Operation> operations = {};

  int heads() const { return pieces.at(0).heads; }
  // The values in one head of its result.
  int size() const;
  // Writes one head of one row to `out`, which may be where its only piece lies.
  void evaluate(const Kernels& kernels, const View* buffers, int row, int head, float* out) const;

  // Prefetches its lists, which the weights have pushed out of the caches since the last token.
  void prefetch() const {
    Lines(pieces).fetch();
    Lines(operations).fetch();
  }
  // Prefetches one head's pieces.
  void prefetch_values(const View* buffers, int row, int head) const {
    for (const Place& piece : pieces)
      prefetch_range(piece.in(buffers, head).at(row), piece.size * kFloatBytes);
  }
  // Prefetches all that its lists lead to but the values, which may not have been written yet.
  void rehearse(const View* buffers) const;
};

// The formulas that a multiply evaluates as it quantizes its rows: one piece, and at most a norm of it.
class NormedRows {
 public:
  explicit NormedRows(const Formula& formula);
  Rows in(const Pass& pass) const { return Rows::normed(pass.at(place_), norm_); }

 private:
  const Place place_;
  const Norm norm_;
};

// Evaluates a formula into a buffer.
class Elementwise final : public Step {
 public:
  Elementwise(Formula formula, Place output);
  void append(Program& program, Pass& pass) const override;

 private:
  const Formula formula_;
  const Place output_;
};

}  // namespace intelgemm
