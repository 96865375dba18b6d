// A mixture of experts with its router, which scores the experts for each row and chooses the best.
#pragma once

#include <limits>
#include <numeric>

#include "decoder/formula.h"
#include "ops/moe.h"

namespace intelgemm {

constexpr int kMaxExperts = 4096;

constexpr float kExcluded = -std::numeric_limits<float>::infinity();

// Writes the indices of the `most` highest values, from the highest down.
inline void find_highest(const float* values, int count, int most, int64_t* indices) {
  for (int index = 0; index < count; ++index) {
    int at = std::min(index, most);
    for (; at > 0 && values[index] > values[indices[at - 1]]; --at)
      if (at < most) indices[at] = indices[at - 1];
    if (at < most) indices[at] = index;
  }
}

inline void exclude_sets(float* choice, int size, int sets, int kept, float* scores) {
  for (int set = 0; set < sets; ++set) {
    int64_t best[2];
    find_highest(choice + set * size, size, 2, best);
    scores[set] = choice[set * size + best[0]] + choice[set * size + best[1]];
  }
  for (int set = 0; set < sets; ++set) {
    int ahead = 0;
    for (int other = 0; other < sets; ++other)
      ahead += other < set ? scores[other] >= scores[set] : scores[other] > scores[set];
    if (ahead >= kept) std::fill_n(choice + set * size, size, kExcluded);
  }
}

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
  void route(const Kernels& kernels, float* scores, float* scratch, int64_t* ids, float* weights) const {
    const int count = experts;
    const float top = *std::max_element(scores, scores + count);
    for (int i = 0; i < count; ++i) scores[i] = is_sigmoid ? -scores[i] : scores[i] - top;
    kernels.exponentials(scores, count);
    if (is_sigmoid) {
      for (int i = 0; i < count; ++i) scores[i] = 1 / (1 + scores[i]);
    } else {
      const float total = std::accumulate(scores, scores + count, 0.0f);
      for (int i = 0; i < count; ++i) scores[i] /= total;
    }
    for (int i = 0; i < count; ++i) scratch[i] = scores[i] + (bias.empty() ? 0 : bias[i]);
    if (kept_sets < sets) exclude_sets(scratch, count / sets, sets, kept_sets, scratch + count);
    find_highest(scratch, count, top_k, ids);
    float total = 1e-20f;
    for (int i = 0; i < top_k; ++i) total += weights[i] = scores[ids[i]];
    for (int i = 0; i < top_k; ++i) weights[i] = weights[i] / (normalizes ? total : 1) * scales[ids[i]];
  }
};

class RowChooser final : public Chooser {
 public:
  RowChooser(const Router& router, const View& logits, const View& errors)
      : router_(router), logits_(logits), errors_(errors) {}

  void choose(const Kernels& kernels, int row, int64_t* ids, float* weights) const override {
    alignas(kLine) float scores[kMaxExperts], scratch[2 * kMaxExperts];
    const Term terms[] = {{logits_.floats(row), 1.0f}, {errors_.floats(row), 1.0f}};
    kernels.mix(terms, 2, 0, router_.experts, Dtype::float32, scores);
    router_.route(kernels, scores, scratch, ids, weights);
  }
  float shared_weight(const Kernels& kernels, int row) const override {
    if (!router_.weighs_shared()) return 1;
    alignas(kLine) float power[kLineFloats] = {
        -(logits_.floats(row)[router_.experts] + errors_.floats(row)[router_.experts])};
    kernels.exponentials(power, 1);
    return 1 / (1 + power[0]);
  }
  void rehearse() const override {
    Lines(this, this + 1).fetch();
    Lines(&router_, &router_ + 1).fetch();
    for (const std::vector<float>* values : {&router_.bias, &router_.scales})
      prefetch_range(values->data(), int64_t(values->size() * sizeof(float)));
  }

 private:
  const Router& router_;
  const View logits_, errors_;
};

// With `adds`, the mixture's result is added to what its output holds. The router reads the last input.
class Experts final : public Step {
 public:
  Experts(Router router, std::shared_ptr<const Moe> experts, const std::vector<Formula>& inputs, Place output,
          bool adds)
      : router_(std::move(router)),
        experts_(std::move(experts)),
        input_(inputs.front()),
        routers_input_(inputs.back()),
        output_(output),
        adds_(adds) {}
  void append(Program& program, Pass& pass) const override {
    const Rows x = input_.in(pass);
    const int rows = x.count(), count = router_.logits->oc(0), top_k = router_.top_k;
    const View logits = program.floats(rows, count), errors = program.floats(rows, count);
    const Output outs[] = {logits, errors}, out{pass.at(output_), adds_};
    router_.logits->append(program, routers_input_.in(pass), outs, {});
    const RowChooser& chooser = program.make<RowChooser>(router_, logits, errors);
    if (rows == 1) return experts_->append_chosen(program, x, out, chooser, top_k);

    int64_t* const ids = program.array<int64_t>(size_t(rows * top_k));
    float* const weights = program.array<float>(size_t(rows * top_k));
    append_loop(program, "route", rows, pass.knobs.threads_for(rows * count * int64_t(kLine)),
                [&chooser, &kernels = *pass.knobs.kernels, ids, weights, top_k](int, int row) {
                  chooser.choose(kernels, row, ids + row * top_k, weights + row * top_k);
                });
    experts_->append_later(program, x, out, chooser, {ids, weights, top_k});
  }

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
