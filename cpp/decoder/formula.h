// A *formula* computes one head of one row. It joins some pieces, and applies small operations to them in
// order. A step that can do so evaluates its inputs' formulas itself. Any other formula is an Elementwise
// step.
#pragma once

#include "decoder/key_format.h"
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

struct Formula {
  std::vector<Place> pieces;
  std::vector<Operation> operations = {};

  int size() const {
    int total = 0;
    for (const Place& piece : pieces) total += piece.size;
    return total;
  }
  // `out` may be the only piece.
  void evaluate(const Kernels& kernels, const View* buffers, int row, int head, float* out) const;
  // Its lists, which the weights have pushed out of the caches since the last token.
  void prefetch() const {
    Lines(pieces).fetch();
    Lines(operations).fetch();
  }
  void prefetch_values(const View* buffers, int row, int head) const {
    for (const Place& piece : pieces)
      prefetch_range(piece.in(buffers, head).at(row), piece.size * int64_t(sizeof(float)));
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

// The formulas that a multiply evaluates as it quantizes its rows: one piece, and at most a norm of all of
// it.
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
  void append(Program& program, Pass& pass) const override;

 private:
  const Formula formula_;
  const Place output_;
};

// Copies each row's heads out of the network, so that Python can look at them. It changes nothing.
class Sample final : public Step {
 public:
  Sample(Formula formula, float* out) : formula_(std::move(formula)), out_(out) {}
  void append(Program& program, Pass& pass) const override;

 private:
  const Formula formula_;
  float* const out_;
};

}  // namespace intelgemm
