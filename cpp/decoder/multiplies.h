// The steps that multiply rows by weights.
#pragma once

#include <vector>

#include "decoder/formula.h"
#include "decoder/step.h"
#include "formats/format.h"
#include "ops/op.h"
#include "ops/rows.h"

namespace intelgemm {

// Runs an op. The output head is the one that writes kLogitsBuffer, and it takes only the rows whose logits
// are wanted.
class OpStep final : public Step {
 public:
  // With `adds`, the op's results are added to what its outputs hold.
  OpStep(OpPtr op, const Formula& input, std::vector<Place> outputs, bool adds);

  void append(Program& program, Pass& pass) const override;
  bool writes_logits() const override;
  int64_t scratch_per_row() const override;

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
  // Each matrix lies on one node. `factors` is empty, or [heads][ic] to scale the input by.
  Headwise(Rounding rounding, std::vector<MatrixPtr> matrices, KnobTablePtr knobs, std::vector<float> factors,
           Place input, Place output);

  void append(Program& program, Pass& pass) const override;

 private:
  Rows input_of(const Pass& pass, int head) const;

  const Rounding rounding_;
  const std::vector<MatrixPtr> matrices_;
  std::vector<Slab> slabs_;  // the only one of each matrix
  const KnobTablePtr knobs_;
  const std::vector<float> factors_;
  const Place input_;
  const Place output_;
};

}  // namespace intelgemm
