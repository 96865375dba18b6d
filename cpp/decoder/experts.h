// A mixture of experts with its router, which scores the experts for each row and chooses the best.
#pragma once

#include "decoder/step.h"
#include "ops/moe.h"

namespace intelgemm {

struct Router {
  // Its two outputs add up to the logits: those of the int8 weights, and those of their rounding error.
  OpPtr logits;
  bool is_sigmoid;          // or else softmax
  std::vector<float> bias;  // added to the scores for choosing, and not for weighting; may be empty
  // Experts are chosen only from the `kept_groups` whose best two scores are the highest.
  int groups, kept_groups;
  int top_k;
  bool normalizes;  // the chosen scores, to a sum of one
  float scale;

  // `scores` holds the logits, and reaches to a multiple of 16. `scratch` has room for the experts and the
  // groups. Ties go to the lower index.
  void route(const Kernels& kernels, float* scores, float* scratch, int64_t* ids, float* weights) const;
};

// Adds the mixture's result on the normed rows to those rows.
class Experts final : public Step {
 public:
  Experts(Router router, std::shared_ptr<const Moe> experts, Place rows, Norm norm)
      : router_(std::move(router)), experts_(std::move(experts)), rows_(rows), norm_(std::move(norm)) {}
  void append(Program& program, Pass& pass) const override;

 private:
  const Router router_;
  const std::shared_ptr<const Moe> experts_;
  const Place rows_;
  const Norm norm_;
};

}  // namespace intelgemm
