// The steps that multiply rows by weights.
#pragma once

#include "decoder/formula.h"

namespace intelgemm {

// With `adds`, the op's results are added to what its outputs hold. The output head is the one that writes
// kLogitsBuffer. It takes only the rows whose logits are wanted.
class OpStep final : public Step {
 public:
  OpStep(OpPtr op, const Formula& input, std::vector<Place> outputs, bool adds)
      : op_(std::move(op)), input_(input), outputs_(std::move(outputs)), adds_(adds) {}

  void append(Program& program, Pass& pass) const override {
    std::pmr::vector<Output> outs(program.memory());
    outs.reserve(outputs_.size());
    for (const Place& place : outputs_) outs.emplace_back(pass.at(place), adds_);
    const Rows x = writes_logits() ? input_.in(pass).picked(pass.picks, outs[0].rows) : input_.in(pass);
    if (x.count() > 0) op_->append(program, x, outs.data(), {});
  }
  bool writes_logits() const override { return outputs_[0].buffer == kLogitsBuffer; }
  int64_t scratch_per_row() const override { return op_->scratch_per_row({}); }

 private:
  const OpPtr op_;
  const NormedRows input_;
  const std::vector<Place> outputs_;
  const bool adds_;
};

// Multiplies each head of a row by a matrix of its own, all in one stage. Latent attention does that to take
// its queries into the latent space, and its results out of it.
class Headwise final : public Step {
 public:
  // `factors` is empty, or [heads][ic] to scale the input by.
  Headwise(Rounding rounding, std::vector<MatrixPtr> matrices, KnobTablePtr knobs, std::vector<float> factors,
           Place input, Place output)
      : rounding_(rounding),
        matrices_(matrices),
        knobs_(knobs),
        factors_(factors),
        input_(input),
        output_(output) {
    for (const MatrixPtr& matrix : matrices_) slabs_.push_back(matrix->slabs().at(0));
  }

  void append(Program& program, Pass& pass) const override {
    const size_t heads = slabs_.size();
    Multiply& multiply = Multiply::start(program, knobs_->for_rows(pass.rows()), rounding_, heads, heads);
    for (int head = 0; head < input_.heads; ++head) {
      const View x = pass.at(input_, head);
      multiply.products().take(factors_.empty() ? Rows(x.read_only())
                                                : Rows::scaled(x, &factors_[head * x.columns]));
      multiply.products().times(slabs_[head], pass.at(output_, head));
    }
    multiply.append_to(program);
  }

 private:
  const Rounding rounding_;
  const std::vector<MatrixPtr> matrices_;  // each lies on one node
  std::vector<Slab> slabs_;
  const KnobTablePtr knobs_;
  const std::vector<float> factors_;
  const Place input_, output_;
};

}  // namespace intelgemm
