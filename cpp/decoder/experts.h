// A mixture of experts with its router, which scores the experts for each row and chooses the best.
#pragma once

#include "decoder/formula.h"
#include "ops/moe.h"

namespace intelgemm {

constexpr int kMaxExperts = 4096;

struct Router {
  // Its two outputs add up to the logits: those of the int8 weights, and those of their rounding error.
  OpPtr logits;
  bool is_sigmoid;          // or else softmax
  std::vector<float> bias;  // added to the scores for choosing, and not for weighting; may be empty
  // The experts are cut into equal *sets*. Only the `kept_sets` whose best two scores are the highest count.
  int sets, kept_sets;
  int top_k;
  bool normalizes;            // the chosen scores, to a sum of one
  std::vector<float> scales;  // of each expert's weight
  int experts = int(scales.size());

  // A further logit is the shared expert's, whose sigmoid is its weight.
  bool weighs_shared() const { return logits->oc(0) > experts; }

  // `scores` holds the logits, and reaches to a multiple of 16. `scratch` has room for the experts and the
  // sets. Ties go to the lower index.
  void route(const Kernels& kernels, float* scores, float* scratch, int64_t* ids, float* weights) const;
};

// With `adds`, the mixture's result is added to what its output holds.
class Experts final : public Step {
 public:
  Experts(Router router, std::shared_ptr<const Moe> experts, const Formula& input,
          const Formula& routers_input, Place output, bool adds)
      : router_(std::move(router)),
        experts_(std::move(experts)),
        input_(input),
        routers_input_(routers_input),
        output_(output),
        adds_(adds) {}
  void append(Program& program, Pass& pass) const override;
  int64_t scratch_per_row() const override {
    return experts_->scratch_per_row({nullptr, nullptr, router_.top_k});
  }

 private:
  const Router router_;
  const std::shared_ptr<const Moe> experts_;
  const NormedRows input_, routers_input_;
  const Place output_;
  const bool adds_;
};

}  // namespace intelgemm
