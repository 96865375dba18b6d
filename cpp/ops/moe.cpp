#include "ops/moe.h"

#include <stdexcept>
#include <string>

#include "runtime/float_mode.h"

namespace intelgemm {
namespace {

// A row on its way through an expert. `term` is the index of its result among the Mixer's terms.
struct Visit {
  int expert, row;
  size_t term;
};

// Each output row is the sum of its terms, in the order of its ids and then the shared expert.
struct alignas(kLinePair) Mixer final : Task {
  Mixer(std::pmr::memory_resource* memory, const View& to) : terms(memory), row_starts(memory), out(to) {}

  std::pmr::vector<Term> terms;
  std::pmr::vector<size_t> row_starts;  // where each row's terms start, and where the last row's end
  View out;
  const Kernels* kernels = nullptr;
  int shares = 0;

  // Shares are made of pieces of 32 channels, which are whole lines of any dtype.
  void run(int, Claim& claim) const override {
    constexpr int64_t kWidth = 32;
    const DefaultFloatMode mode;
    const int64_t per_row = ceil_div(out.columns, kWidth), all = per_row * out.rows;
    const int64_t end = all * (claim.share() + 1) / shares;
    for (int64_t at = all * claim.share() / shares; at < end;) {
      const int64_t row = at / per_row, stop = std::min(end, (row + 1) * per_row);
      const size_t first = row_starts[size_t(row)];
      kernels->mix(terms.data() + first, int(row_starts[size_t(row) + 1] - first), at % per_row * kWidth,
                   std::min<int64_t>(out.columns, (stop - row * per_row) * kWidth), out.dtype,
                   out.at(int(row)));
      at = stop;
    }
  }
};

const Knobs& knobs_for(const std::vector<KnobTablePtr>& by_experts, size_t experts, int rows) {
  size_t index = 0;
  while (index + 1 < by_experts.size() && size_t{2} << index <= experts) ++index;
  return by_experts[index]->for_rows(rows);
}

}  // namespace

Moe::Moe(Rounding rounding, std::vector<MlpWeights> experts, KnobTablePtr shared_first,
         std::vector<KnobTablePtr> first, std::vector<KnobTablePtr> second)
    : Op(rounding, experts.at(0).ic(), {experts.at(0).oc()}),
      experts_(std::move(experts)),
      shared_first_(std::move(shared_first)),
      routed_(int(experts_.size()) - has_shared()),
      first_(std::move(first)),
      second_(std::move(second)) {
  for (int i = 0; i < routed_; ++i)
    hidden_floats_ = std::max(hidden_floats_, experts_[size_t(i)].hidden_floats());
  for (const MlpWeights& expert : experts_) weights_ += expert.weights();
}

void Moe::check(const Routing& routing, int64_t rows) const {
  for (int64_t i = 0; i < rows * routing.top_k; ++i) {
    if (routing.ids[i] < -1 || routing.ids[i] >= routed_) {
      throw std::invalid_argument("ids must be from 0 to " + std::to_string(routed_ - 1) +
                                  ", or -1 for no expert, got " + std::to_string(routing.ids[i]) +
                                  " in row " + std::to_string(i / routing.top_k));
    }
  }
}

int64_t Moe::scratch_per_row(const Routing& routing) const {
  auto of_one = [&](int64_t floats) { return 4 * (floats + oc(0)); };
  return routing.top_k * of_one(hidden_floats_) + of_one(has_shared() ? experts_.back().hidden_floats() : 0) +
         encoded_bytes(ic());
}

Moe::Shared Moe::start_shared(Program& program, const Rows& x) const {
  if (!has_shared()) return {nullptr, x};
  Multiply& first = Multiply::start(program, shared_first_->for_rows(x.count()), rounding_, 1,
                                    2 * program.team().node_ends.size());
  const Rows hidden = experts_.back().add_first(program, first, x);
  first.seal(program);
  return {&first, hidden};
}

void Moe::append(Program& program, const Rows& x, const Output* outs, const Routing& routing) const {
  append_all(program, x, outs[0], routing, start_shared(program, x));
}

void Moe::append_later(Program& program, const Rows& x, const Output& out, const Routing& routing) const {
  const Shared shared = start_shared(program, x);
  program.append_later(
      [this, x, out, routing, shared, mark = program.mark()](Program& later) {
        later.rewind(mark);
        append_all(later, x, out, routing, shared);
      },
      shared.first ? &shared.first->weights() : nullptr);
}

void Moe::append_all(Program& program, const Rows& x, const Output& out, const Routing& routing,
                     const Shared& shared) const {
  if (shared.first) shared.first->append_to(program);
  Mixer& mixer = program.make<Mixer>(program.memory(), out);
  std::vector<Visit> visits;
  visits.reserve(size_t(x.count() * (routing.top_k + 1)));
  mixer.terms.reserve(visits.capacity() + size_t(x.count()));
  mixer.row_starts.reserve(size_t(x.count()) + 1);
  for (int row = 0; row < x.count(); ++row) {
    auto visit = [&](int64_t expert, float weight) {
      visits.push_back({int(expert), row, mixer.terms.size()});
      mixer.terms.push_back({nullptr, weight});
    };
    mixer.row_starts.push_back(mixer.terms.size());
    if (out.adds) mixer.terms.push_back({out.floats(row), 1.0f});
    for (int64_t slot = row * routing.top_k; slot < (row + 1) * routing.top_k; ++slot) {
      if (routing.ids[slot] >= 0) visit(routing.ids[slot], routing.weights[slot]);
    }
    if (has_shared()) visit(routed_, 1.0f);
  }
  mixer.row_starts.push_back(mixer.terms.size());
  std::sort(visits.begin(), visits.end(), [](const Visit& a, const Visit& b) {
    return std::pair(a.expert, a.term) < std::pair(b.expert, b.term);
  });

  const View results = program.floats(int(visits.size()), oc(0));
  int32_t* const picks = std::pmr::polymorphic_allocator<int32_t>(program.memory()).allocate(visits.size());
  std::vector<Range> by_expert;  // of visits
  int tallest = 1;
  for (int i = 0; i < int(visits.size()); ++i) {
    const Visit& visit = visits[size_t(i)];
    picks[i] = visit.row;
    mixer.terms[visit.term].values = results.floats(i);
    if (i == 0 || visit.expert != visits[size_t(i) - 1].expert) by_expert.emplace_back(i, i);
    const int height = ++by_expert.back().second - by_expert.back().first;
    if (visit.expert < routed_) tallest = std::max(tallest, height);
  }

  const size_t used = by_expert.size(), slabs = used * program.team().node_ends.size();
  const Knobs& second_knobs = knobs_for(second_, used, has_shared() ? std::max(tallest, x.count()) : tallest);
  if (used > 0) {
    Multiply& first =
        Multiply::start(program, knobs_for(first_, used - has_shared(), tallest), rounding_, used, 2 * slabs);
    Multiply& second = Multiply::start(program, second_knobs, rounding_, used, slabs);
    for (const auto& [begin, end] : by_expert) {
      const int index = visits[size_t(begin)].expert;
      const MlpWeights& expert = experts_[size_t(index)];
      expert.add_second(second,
                        index == routed_
                            ? shared.hidden
                            : expert.add_first(program, first, x.picked(picks + begin, end - begin)),
                        results.row_range(begin, end - begin));
    }
    if (used > size_t(has_shared())) first.append_to(program);
    second.append_to(program);
  }
  mixer.kernels = second_knobs.kernels;
  mixer.shares = second_knobs.threads;
  program.append(
      {&mixer, mixer.shares, 1, {Lines(&mixer, &mixer + 1), Lines(mixer.terms), Lines(mixer.row_starts)}});
}

}  // namespace intelgemm
