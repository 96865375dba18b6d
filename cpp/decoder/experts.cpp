#include "decoder/experts.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "base/sizes.h"
#include "base/view.h"
#include "kernels/kernels.h"
#include "ops/moe.h"
#include "ops/products.h"
#include "program/program.h"
#include "runtime/lines.h"
#include "schedule/knobs.h"

namespace intelgemm {
namespace {

// These two work in place, and may touch x up to the next multiple of 16.
void sigmoid(const Kernels& kernels, float* x, int count) {
  for (int i = 0; i < count; ++i) x[i] = -x[i];
  kernels.exponentials(x, count);
  for (int i = 0; i < count; ++i) x[i] = 1 / (1 + x[i]);
}

void softmax(const Kernels& kernels, float* x, int count) {
  const float top = *std::max_element(x, x + count);
  for (int i = 0; i < count; ++i) x[i] -= top;
  kernels.exponentials(x, count);
  const float total = std::accumulate(x, x + count, 0.0f);
  for (int i = 0; i < count; ++i) x[i] /= total;
}

// Writes the indices of the `k` highest values, from the highest down. It is an insertion sort whose list
// drops what falls off its end.
void find_top_k(const float* values, int count, int k, int64_t* indices) {
  for (int index = 0; index < count; ++index) {
    int rank = std::min(index, k);
    while (rank > 0 && values[index] > values[indices[rank - 1]]) {
      if (rank < k) indices[rank] = indices[rank - 1];
      --rank;
    }
    if (rank < k) indices[rank] = index;
  }
}

// Gives the lowest possible score to the experts of all but the best groups.
void exclude_groups(const Router& router, float* scores) {
  const int size = router.experts() / router.expert_groups;
  float group_scores[kMaxExperts];
  for (int group = 0; group < router.expert_groups; ++group) {
    const float* const members = scores + group * size;
    int64_t best[2];
    find_top_k(members, size, 2, best);
    group_scores[group] = members[best[0]] + members[best[1]];
  }
  for (int group = 0; group < router.expert_groups; ++group) {
    int better_groups = 0;
    for (int other = 0; other < group; ++other) better_groups += group_scores[other] >= group_scores[group];
    for (int other = group + 1; other < router.expert_groups; ++other)
      better_groups += group_scores[other] > group_scores[group];
    if (better_groups >= router.kept_groups)
      std::fill_n(scores + group * size, size, -std::numeric_limits<float>::infinity());
  }
}

void choose_experts(const Router& router, const float* scores, int64_t* ids) {
  const int count = router.experts();
  alignas(kLine) float biased[kMaxExperts];
  for (int i = 0; i < count; ++i) biased[i] = scores[i] + (router.bias.empty() ? 0 : router.bias[i]);
  if (router.kept_groups < router.expert_groups) exclude_groups(router, biased);
  find_top_k(biased, count, router.top_k, ids);
}

void weigh_experts(const Router& router, const float* scores, const int64_t* ids, float* weights) {
  float total = 1e-20f;  // in case all the scores are zero
  for (int i = 0; i < router.top_k; ++i) total += scores[ids[i]];
  const float divisor = router.normalizes ? total : 1;
  for (int i = 0; i < router.top_k; ++i) weights[i] = scores[ids[i]] / divisor * router.scales[ids[i]];
}

// Routes the rows of one pass, from the two outputs of the router's multiply.
class RowChooser final : public Chooser {
 public:
  RowChooser(const Router& router, const View& logits, const View& errors)
      : router_(router), logits_(logits), errors_(errors) {}

  void choose(const Kernels& kernels, int row, int64_t* ids, float* weights) const override {
    const int count = router_.experts();
    alignas(kLine) float scores[kMaxExperts];
    const Term terms[] = {{.values = logits_.floats(row), .weight = 1},
                          {.values = errors_.floats(row), .weight = 1}};
    kernels.mix(terms, /*count=*/2, /*begin=*/0, /*end=*/count, Dtype::float32, scores);
    if (router_.is_sigmoid) {
      sigmoid(kernels, scores, count);
    } else {
      softmax(kernels, scores, count);
    }
    choose_experts(router_, scores, ids);
    weigh_experts(router_, scores, ids, weights);
  }

  float shared_weight(const Kernels& kernels, int row) const override {
    const int column = router_.experts();
    if (column >= logits_.columns) return 1;
    alignas(kLine) float weight[kLineFloats] = {logits_.floats(row)[column] + errors_.floats(row)[column]};
    sigmoid(kernels, weight, 1);
    return weight[0];
  }

  void rehearse() const override {
    Lines(this, this + 1).fetch();
    Lines(&router_, &router_ + 1).fetch();
    prefetch_range(router_.bias.data(), int64_t(router_.bias.size()) * kFloatBytes);
    prefetch_range(router_.scales.data(), int64_t(router_.scales.size()) * kFloatBytes);
  }

 private:
  const Router& router_;
  const View logits_;
  const View errors_;
};

// Appends the stage that routes all the rows, and returns where it will write.
Routing append_routing(Program& program, const Pass& pass, const RowChooser& chooser, const Router& router) {
  const int rows = pass.rows();
  const int top_k = router.top_k;
  int64_t* const ids = program.array<int64_t>(size_t(rows * top_k));
  float* const weights = program.array<float>(size_t(rows * top_k));
  auto route = [&chooser, &kernels = *pass.knobs.kernels, ids, weights, top_k](int /*seat*/, int row) {
    chooser.choose(kernels, row, ids + row * top_k, weights + row * top_k);
  };
  const int64_t cost = rows * router.logits->oc(0) * int64_t(kLine);  // as if each logit were a line to read
  append_loop(program, "route", rows, pass.knobs.threads_for(cost), route);
  return {.ids = ids, .weights = weights, .top_k = top_k};
}

}  // namespace

Experts::Experts(Router router, std::shared_ptr<const Moe> moe, const Formula& input,
                 const Formula& router_input, Place output, bool adds)
    : router_(std::move(router)),
      moe_(std::move(moe)),
      input_(input),
      router_input_(router_input),
      output_(output),
      adds_(adds) {}

void Experts::append(Program& program, Pass& pass) const {
  const Rows x = input_.in(pass);
  const View logits = program.floats(x.count(), router_.logits->oc(0));
  const View errors = program.floats(x.count(), router_.logits->oc(0));
  const Output router_outputs[] = {logits, errors};
  router_.logits->append(program, router_input_.in(pass), router_outputs, Routing());

  const RowChooser& chooser = program.make<RowChooser>(router_, logits, errors);
  const Output out(pass.at(output_), adds_);
  if (x.count() == 1) {
    // Each thread routes a lone row for itself, which saves a stage.
    moe_->append_chosen(program, x, out, chooser, router_.top_k);
  } else {
    const Routing routing = append_routing(program, pass, chooser, router_);
    moe_->append_later(program, x, out, chooser, routing);
  }
}

int64_t Experts::scratch_per_row() const { return moe_->scratch_per_row({.top_k = router_.top_k}); }

}  // namespace intelgemm
