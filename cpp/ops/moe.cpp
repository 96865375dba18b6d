#include "ops/moe.h"

#include "ops/moe_stages.h"

namespace intelgemm {
namespace {

int64_t bytes_of(const Slab& slab) { return slab.panels > 0 ? slab.bytes() : 0; }

// Widens `extent` to take in these slabs of one expert on one node. `blocks` counts the encodings, up to two.
void take_in(Extent& extent, std::optional<Encoding>& seen, std::initializer_list<Slab> slabs, int ic) {
  int panels = 0;
  for (const Slab& slab : slabs) {
    if (slab.panels == 0) continue;
    const Encoding encoding{slab.format->id, slab.is_rotated, slab.order};
    extent.blocks = std::max(extent.blocks, seen.value_or(encoding) == encoding ? 1 : 2);
    seen = encoding;
    extent.add(*slab.format);
    panels += slab.panels;
  }
  extent.panels = std::max(extent.panels, panels);
  extent.widest = std::max(extent.widest, ic);
}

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
  for (const MlpWeights& expert : experts_) {
    weights_ += expert.weights();
    nodes_ = std::max(nodes_, int(expert.nodes().size()));
  }
  std::optional<Encoding> of_first, of_second;
  for (size_t node = 0; node < size_t(nodes_); ++node) {
    for (int expert = 0; expert < int(experts_.size()); ++expert) {
      const std::vector<MlpSlabs>& all = experts_[expert].nodes();
      const MlpSlabs none{{}, {}, {}, all[0].width, all[0].gating};
      const MlpSlabs& own = slabs_.emplace_back(node < all.size() ? all[node] : none);
      take_in(second_extent_, of_second, {own.down}, own.width);
      (expert == routed_ ? shared_bytes_ : second_bytes_) += bytes_of(own.down);
      if (expert == routed_) continue;
      first_bytes_ += bytes_of(own.gate) + bytes_of(own.up);
      take_in(first_extent_, of_first, {own.gate, own.up}, ic());
      hidden_floats_ = std::max(hidden_floats_, own.hidden_floats());
    }
  }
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

Moe::Call& Moe::start(Program& program, const Rows& x, Output out, int top_k, const Chooser* chooser) const {
  const int rows = x.count(), slots = rows * top_k;
  View shared_hidden{};
  if (has_shared())
    shared_hidden = experts_.back().append_first(program, shared_first_->for_rows(rows), rounding_, x);
  const View hidden = program.floats(slots, hidden_floats_);
  const View results = program.floats(slots + shared_hidden.rows, oc(0));
  const Visits visits(program.array<uint8_t>(size_t(Visits::bytes(slots))), slots);
  return *new (program.memory()->allocate(sizeof(Call), alignof(Call)))
      Call{*this, x, out, hidden, shared_hidden, results, top_k, chooser, false, visits};
}

void Moe::append(Program& program, const Rows& x, const Output* outs, const Routing& routing) const {
  sort_and_append(program, start(program, x, outs[0], int(routing.top_k), nullptr), routing);
}

void Moe::append_later(Program& program, const Rows& x, const Output& out, const Chooser& chooser,
                       const Routing& routing) const {
  Call& call = start(program, x, out, int(routing.top_k), &chooser);
  program.append_later([this, &call, routing](Program& later) { sort_and_append(later, call, routing); });
}

void Moe::append_chosen(Program& program, const Rows& x, Output out, const Chooser& chooser,
                        int top_k) const {
  Call& call = start(program, x, out, top_k, &chooser);
  call.is_chosen = true;
  call.visits.used = call.visits.count = top_k;
  call.visits.tallest = 1;
  append_routed(program, call);
}

void Moe::sort_and_append(Program& program, Call& call, const Routing& routing) const {
  call.visits.sort(routing, call.x.count(), routed_, program.array<int32_t>(size_t(routed_)));
  append_routed(program, call);
}

void Moe::append_routed(Program& program, const Call& call) const {
  const Visits& visits = call.visits;
  const int shared_rows = call.shared_hidden.rows, used = visits.used + has_shared();
  const int tallest = std::max({visits.tallest, shared_rows, 1});
  const Knobs& knobs = knobs_for(second_, size_t(used), tallest);
  Routed& second = program.make<Routed>(program, call, knobs, nullptr);
  if (visits.used > 0) {
    program.make<Routed>(program, call, knobs_for(first_, size_t(visits.used), visits.tallest), &second)
        .append_to(program, visits.used, visits.count, visits.tallest);
  }
  if (used > 0) second.append_to(program, used, visits.count + shared_rows, tallest);
  program.make<Mixer>(program, call, knobs);
}

}  // namespace intelgemm
