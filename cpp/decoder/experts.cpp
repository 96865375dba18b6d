#include "decoder/experts.h"

#include <limits>
#include <numeric>

#include "program/loop.h"

namespace intelgemm {
namespace {

constexpr float kExcluded = -std::numeric_limits<float>::infinity();

// Writes the indices of the `most` highest values, from the highest down.
void find_highest(const float* values, int count, int most, int64_t* indices) {
  for (int index = 0; index < count; ++index) {
    int at = std::min(index, most);
    for (; at > 0 && values[index] > values[indices[at - 1]]; --at) {
      if (at < most) indices[at] = indices[at - 1];
    }
    if (at < most) indices[at] = index;
  }
}

void exclude_sets(float* choice, int size, int sets, int kept, float* scores) {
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

}  // namespace

void Router::route(const Kernels& kernels, float* scores, float* scratch, int64_t* ids,
                   float* weights) const {
  const int count = logits->oc(0);
  const float top = *std::max_element(scores, scores + count);
  for (int i = 0; i < count; ++i) scores[i] = is_sigmoid ? -scores[i] : scores[i] - top;
  kernels.exponentials(scores, count);
  if (is_sigmoid) {
    for (int i = 0; i < count; ++i) scores[i] = 1 / (1 + scores[i]);
  } else {
    const float total = std::accumulate(scores, scores + count, 0.0f);
    for (int i = 0; i < count; ++i) scores[i] /= total;
  }
  for (int i = 0; i < count; ++i) scratch[i] = scores[i] + (bias.empty() ? 0 : bias[size_t(i)]);
  if (kept_sets < sets) exclude_sets(scratch, count / sets, sets, kept_sets, scratch + count);
  find_highest(scratch, count, top_k, ids);
  float total = 1e-20f;
  for (int i = 0; i < top_k; ++i) total += weights[i] = scores[ids[i]];
  for (int i = 0; i < top_k; ++i) weights[i] = (normalizes ? weights[i] / total : weights[i]) * scale;
}

void Experts::append(Program& program, Pass& pass) const {
  const Rows x = input_.in(pass);
  const int rows = x.count(), count = router_.logits->oc(0);
  const View logits = program.floats(rows, count), errors = program.floats(rows, count + router_.sets);
  const Output outs[] = {logits, errors.column_range(0, count)};
  router_.logits->append(program, x, outs, {});

  const size_t slots = size_t(rows * router_.top_k);
  int64_t* const ids = std::pmr::polymorphic_allocator<int64_t>(program.memory()).allocate(slots);
  float* const weights = std::pmr::polymorphic_allocator<float>(program.memory()).allocate(slots);
  append_loop(
      program, rows, pass.knobs.threads_for(rows * count * int64_t(kLine)),
      [&router = router_, &kernels = *pass.knobs.kernels, logits, errors, ids, weights](int, int row) {
        float *const scores = logits.floats(row), *const error = errors.floats(row);
        for (int i = 0; i < logits.columns; ++i) scores[i] += error[i];
        router.route(kernels, scores, error, ids + row * router.top_k, weights + row * router.top_k);
      });
  experts_->append_later(program, x, {pass.at(output_), adds_}, {ids, weights, router_.top_k});
}

}  // namespace intelgemm
