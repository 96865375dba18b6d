// A mixture of experts with its router, which scores the experts for each row and chooses the best.
#pragma once

#include <memory>
#include <vector>

#include "decoder/formula.h"
#include "decoder/step.h"
#include "ops/op.h"

namespace intelgemm {

class Moe;

constexpr int kMaxExperts = 4096;

struct Router {
  // Its two outputs add up to the logits: those of the int8 weights, and those of their rounding error.
  // A logit beyond the experts' is the shared expert's, whose sigmoid is its weight.
  OpPtr logits = {};
  bool is_sigmoid = false;       // or else the scores are the softmax of the logits
  std::vector<float> bias = {};  // added to the scores for choosing, and not for weighting; may be empty
  // The experts are cut into equal groups. Only the `kept_groups` whose best two scores are the highest
  // count.
  int expert_groups = 1;
  int kept_groups = 1;
  int top_k = 1;                   // ties go to the lower index
  bool normalizes = false;         // the chosen scores, to a sum of one
  std::vector<float> scales = {};  // of each expert's weight

  int experts() const { return int(scales.size()); }
};

class Experts final : public Step {
 public:
  // With `adds`, the mixture's result is added to what its output holds.
  Experts(Router router, std::shared_ptr<const Moe> moe, const Formula& input, const Formula& router_input,
          Place output, bool adds);

  void append(Program& program, Pass& pass) const override;
  int64_t scratch_per_row() const override;

 private:
  const Router router_;
  const std::shared_ptr<const Moe> moe_;
  const NormedRows input_;
  const NormedRows router_input_;
  const Place output_;
  const bool adds_;
};

}  // namespace intelgemm
