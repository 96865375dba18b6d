// Multiplies each head of a row by a matrix of its own, all in one stage. Latent attention does that to take
// its queries into the latent space, and its results out of it.
#pragma once

#include "decoder/step.h"

namespace intelgemm {

class Headwise final : public Step {
 public:
  // Each head takes the first of its columns in `input`. `factors` is empty, or [heads][ic] to scale them by.
  Headwise(int planes, std::vector<MatrixPtr> matrices, KnobTablePtr knobs, std::vector<float> factors,
           Place input, Place output)
      : planes_(planes),
        matrices_(std::move(matrices)),
        knobs_(std::move(knobs)),
        factors_(std::move(factors)),
        input_(input),
        output_(output) {
    for (const MatrixPtr& matrix : matrices_) slabs_.push_back(matrix->slabs().at(0));
  }

  void append(Program& program, Pass& pass) const override {
    const View x = pass.at(input_), out = pass.at(output_);
    const int heads = int(slabs_.size()), ic = matrices_[0]->ic();
    Multiply& multiply =
        Multiply::start(program, knobs_->for_rows(x.rows), planes_, slabs_.size(), slabs_.size());
    for (int head = 0; head < heads; ++head) {
      const View own = x.column_range(x.columns / heads * head, ic);
      const Slab& slab = slabs_[size_t(head)];
      multiply.take(factors_.empty() ? Rows(own.read_only())
                                     : Rows::scaled(own, factors_.data() + head * ic));
      multiply.times(slab, out.column_range(head * slab.oc, slab.oc));
    }
    multiply.append_to(program);
  }

 private:
  const int planes_;
  const std::vector<MatrixPtr> matrices_;  // each lies on one node
  std::vector<Slab> slabs_;
  const KnobTablePtr knobs_;
  const std::vector<float> factors_;
  const Place input_, output_;
};

}  // namespace intelgemm
