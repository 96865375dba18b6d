#include "ops/moe.h"

#include <stdexcept>
#include <string>

#include "runtime/float_mode.h"

namespace intelgemm {
namespace {

// A row on its way through an expert. `term` is its place in the row's sum.
struct Visit {
  int expert, row;
  size_t term;
};

// Each output row is the sum of its terms, in the order of its ids and then the shared expert.
struct Mixer final : Task {
  const Kernels* kernels;
  std::vector<Term> terms;
  std::vector<size_t> row_starts;
  Output out;
  int64_t oc;
  int shares;

  // Shares are runs of (row, 32 channels), which are whole lines of any dtype.
  void run(int, Claim& claim) const override {
    constexpr int64_t kWidth = 32;
    const DefaultFloatMode mode;
    const int64_t per_row = ceil_div(oc, kWidth), all = per_row * int64_t(row_starts.size() - 1);
    const int64_t end = all * (claim.share() + 1) / shares;
    for (int64_t at = all * claim.share() / shares; at < end;) {
      const int64_t row = at / per_row, stop = std::min(end, (row + 1) * per_row);
      const size_t first = row_starts[size_t(row)];
      kernels->mix(terms.data() + first, int(row_starts[size_t(row) + 1] - first), at % per_row * kWidth,
                   std::min(oc, (stop - row * per_row) * kWidth), out.dtype,
                   static_cast<uint8_t*>(out.data) + row * out.stride);
      at = stop;
    }
  }
};

const Plan& plan_for(const std::vector<PlansPtr>& by_experts, size_t experts, int rows) {
  size_t index = 0;
  while (index + 1 < by_experts.size() && size_t{2} << index <= experts) ++index;
  return by_experts[index]->for_rows(rows);
}

}  // namespace

Moe::Moe(std::shared_ptr<Executor> executor, int planes, std::vector<Expert> experts, bool has_shared,
         std::vector<PlansPtr> first, std::vector<PlansPtr> second)
    : Layer(std::move(executor), planes, experts.at(0).ic(), {experts.at(0).oc()}),
      experts_(std::move(experts)),
      has_shared_(has_shared),
      routed_(int(experts_.size()) - has_shared),
      first_(std::move(first)),
      second_(std::move(second)) {
  for (int i = 0; i < routed_; ++i)
    hidden_floats_ = std::max(hidden_floats_, experts_[size_t(i)].hidden_floats());
}

void Moe::run(const Batch& batch) {
  for (int64_t i = 0; i < batch.rows * batch.top_k; ++i) {
    if (batch.ids[i] < -1 || batch.ids[i] >= routed_) {
      throw std::invalid_argument("ids must be from 0 to " + std::to_string(routed_ - 1) +
                                  ", or -1 for no expert, got " + std::to_string(batch.ids[i]) + " in row " +
                                  std::to_string(i / batch.top_k));
    }
  }
  auto scratch = [&](int64_t floats) { return encoded_bytes(ic() + floats / 2) + 4 * (floats + oc(0)); };
  const int64_t per_row =
      batch.top_k * scratch(hidden_floats_) + scratch(has_shared_ ? experts_.back().hidden_floats() : 0);
  in_passes(batch.rows, per_row, [&](int64_t first, int rows) { run_pass(batch, first, rows); });
}

void Moe::run_pass(const Batch& batch, int64_t first, int rows) {
  Mixer mixer;
  std::vector<Visit> visits;
  visits.reserve(size_t(rows * (batch.top_k + 1))), mixer.terms.reserve(visits.capacity());
  int64_t hidden_floats = 0;
  for (int row = 0; row < rows; ++row) {
    auto visit = [&](int64_t expert, float weight) {
      visits.push_back({int(expert), row, mixer.terms.size()});
      mixer.terms.push_back({nullptr, weight});
      hidden_floats += experts_[size_t(expert)].hidden_floats();
    };
    mixer.row_starts.push_back(mixer.terms.size());
    for (int64_t slot = (first + row) * batch.top_k, end = slot + batch.top_k; slot < end; ++slot) {
      if (batch.ids[slot] >= 0) visit(batch.ids[slot], batch.weights[slot]);
    }
    if (has_shared_) visit(routed_, 1.0f);
  }
  mixer.row_starts.push_back(mixer.terms.size());
  std::sort(visits.begin(), visits.end(), [](const Visit& a, const Visit& b) {
    return std::pair(a.expert, a.term) < std::pair(b.expert, b.term);
  });

  std::vector<int32_t> picks(visits.size());
  std::vector<Range> groups;
  int tallest = 1;
  for (int i = 0; i < int(visits.size()); ++i) {
    picks[size_t(i)] = visits[size_t(i)].row;
    if (i == 0 || visits[size_t(i)].expert != visits[size_t(i) - 1].expert) groups.emplace_back(i, i);
    tallest = std::max(tallest, ++groups.back().second - groups.back().first);
  }

  Call call(*executor_);
  const int64_t result_floats = round_up(oc(0), kPanelWidth);
  float* hidden = call.intermediates(hidden_floats + int64_t(visits.size()) * result_floats);
  float* const results = hidden + hidden_floats;
  const Plan& second_plan = plan_for(second_, groups.size(), tallest);
  if (!groups.empty()) {
    Phase& first_phase = call.add_phase(plan_for(first_, groups.size(), tallest), planes_);
    Phase& second_phase = call.add_phase(second_plan, planes_);
    for (const auto& [begin, end] : groups) {
      const Expert& expert = experts_[size_t(visits[size_t(begin)].expert)];
      Rows picked = input(batch, first, end - begin);
      picked.picks = picks.data() + begin;
      expert.add_first(first_phase, picked, hidden);
      expert.add_second(second_phase, hidden, end - begin,
                        {results + begin * result_floats, result_floats * 4, Dtype::float32});
      hidden += (end - begin) * expert.hidden_floats();
    }
  }
  for (size_t i = 0; i < visits.size(); ++i)
    mixer.terms[visits[i].term].values = results + int64_t(i) * result_floats;
  mixer.kernels = second_plan.kernels, mixer.shares = second_plan.threads;
  mixer.out = output(batch, 0, first), mixer.oc = oc(0);
  const Stage closing{&mixer,
                      mixer.shares,
                      1,
                      nullptr,
                      {Lines(&mixer, &mixer + 1), Lines(mixer.terms), Lines(mixer.row_starts)}};
  call.run(successor_, {Lines(this, successor_.used_end()), Lines(first_), batch.caller}, false, &closing);
}

void Moe::prefetch() {
  if (!has_shared_) return;
  Call call(*executor_);
  const Expert& shared = experts_.back();
  shared.add_first(call.add_phase(first_[0]->for_rows(1), planes_), unread_row(),
                   call.intermediates(shared.hidden_floats()));
  call.prefetch();
}

}  // namespace intelgemm
