#include "ops/moe.h"

#include <algorithm>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>

#include "ops/moe_stages.h"

namespace intelgemm {
namespace {

int64_t bytes_of(const Slab& slab) { return slab.panels > 0 ? slab.bytes() : 0; }

// by_experts[i] is for 2^i experts in use, and the last one for any more.
const Knobs& knobs_for(const std::vector<KnobTablePtr>& by_experts, size_t experts, int rows) {
  size_t index = 0;
  while (index + 1 < by_experts.size() && size_t{2} << index <= experts) ++index;
  return by_experts[index]->for_rows(rows);
}

// A node that has none of the expert gets slabs with no panels.
MlpSlabs slabs_on(size_t node, const MlpWeights& expert) {
  const std::vector<MlpSlabs>& nodes = expert.nodes();
  if (node < nodes.size()) return nodes[node];
  return {.width = nodes[0].width, .gating = nodes[0].gating};
}

}  // namespace

void Moe::ExpertSizes::take_in(std::initializer_list<Slab> slabs, int ic, std::optional<Encoding>& last) {
  int panels = 0;
  for (const Slab& slab : slabs) {
    if (slab.panels == 0) continue;
    const Encoding encoding = Encoding::of(slab);
    if (last && !(*last == encoding)) mixes_encodings = true;
    last = encoding;
    extent.add(*slab.format);
    panels += slab.panels;
  }
  extent.panels = std::max(extent.panels, panels);
  extent.widest = std::max(extent.widest, ic);
}

Moe::Moe(Rounding rounding, std::vector<MlpWeights> experts, KnobTablePtr shared_knobs,
         std::vector<KnobTablePtr> gate_up_knobs, std::vector<KnobTablePtr> down_knobs)
    : Op(rounding, experts.at(0).ic(), {experts.at(0).oc()}),
      experts_(std::move(experts)),
      shared_knobs_(std::move(shared_knobs)),
      routed_(int(experts_.size()) - has_shared()),
      gate_up_knobs_(std::move(gate_up_knobs)),
      down_knobs_(std::move(down_knobs)) {
  for (const MlpWeights& expert : experts_) {
    weights_ += expert.weights();
    nodes_ = std::max(nodes_, int(expert.nodes().size()));
  }
  for (size_t node = 0; node < size_t(nodes_); ++node) {
    for (const MlpWeights& expert : experts_) slabs_.push_back(slabs_on(node, expert));
  }
  measure_experts();
}

void Moe::measure_experts() {
  std::optional<Encoding> gate_up_encoding;
  std::optional<Encoding> down_encoding;
  for (int node = 0; node < nodes_; ++node) {
    for (int expert = 0; expert < routed_; ++expert) {
      const MlpSlabs& slabs = slabs_of(node, expert);
      gate_up_sizes_.take_in({slabs.gate, slabs.up}, ic(), gate_up_encoding);
      gate_up_sizes_.routed_bytes += bytes_of(slabs.gate) + bytes_of(slabs.up);
      down_sizes_.take_in({slabs.down}, slabs.width, down_encoding);
      down_sizes_.routed_bytes += bytes_of(slabs.down);
      hidden_floats_ = std::max(hidden_floats_, slabs.hidden_floats());
    }
    if (!has_shared()) continue;
    const MlpSlabs& shared = slabs_of(node, shared_expert());
    down_sizes_.take_in({shared.down}, shared.width, down_encoding);
    shared_down_bytes_ += bytes_of(shared.down);
  }
}

void Moe::check(const Routing& routing, int64_t rows) const {
  for (int64_t slot = 0; slot < rows * routing.top_k; ++slot) {
    const int64_t id = routing.ids[slot];
    if (id < -1 || id >= routed_) {
      throw std::invalid_argument("ids must be from 0 to " + std::to_string(routed_ - 1) +
                                  ", or -1 for no expert, got " + std::to_string(id) + " in row " +
                                  std::to_string(slot / routing.top_k));
    }
  }
}

int64_t Moe::scratch_per_row(const Routing& routing) const {
  auto visit_bytes = [&](int64_t hidden_floats) { return kFloatBytes * (hidden_floats + oc(0)); };
  const int shared_floats = has_shared() ? experts_.back().hidden_floats() : 0;
  return routing.top_k * visit_bytes(hidden_floats_) + visit_bytes(shared_floats) + encoded_bytes(ic());
}

void Moe::append(Program& program, const Rows& x, const Output* outs, const Routing& routing) const {
  Call& call = start_call(program, x, outs[0], int(routing.top_k), /*chooser=*/nullptr);
  sort_and_append(program, call, routing);
}

void Moe::append_later(Program& program, const Rows& x, const Output& out, const Chooser& chooser,
                       const Routing& routing) const {
  Call& call = start_call(program, x, out, int(routing.top_k), &chooser);
  program.append_later([this, &call, routing](Program& later) { sort_and_append(later, call, routing); });
}

void Moe::append_chosen(Program& program, const Rows& x, Output out, const Chooser& chooser,
                        int top_k) const {
  Call& call = start_call(program, x, out, top_k, &chooser);
  call.is_chosen = true;
  call.visits.expect_one_row(top_k);
  append_routed(program, call);
}

// Appends the shared expert's gate and up, and takes the memory for all that follows.
Moe::Call& Moe::start_call(Program& program, const Rows& x, Output out, int top_k,
                           const Chooser* chooser) const {
  const int rows = x.count();
  const int slots = rows * top_k;
  View shared_hidden{};
  if (has_shared())
    shared_hidden = experts_.back().append_gate_up(program, shared_knobs_->for_rows(rows), rounding_, x);
  const View hidden = program.floats(slots, hidden_floats_);
  const View results = program.floats(slots + shared_hidden.rows, oc(0));
  const Visits visits(program.array<uint8_t>(size_t(Visits::bytes(slots))), slots);
  void* const memory = program.memory()->allocate(sizeof(Call), alignof(Call));
  return *new (memory) Call{.moe = *this,
                            .x = x,
                            .out = out,
                            .hidden = hidden,
                            .shared_hidden = shared_hidden,
                            .results = results,
                            .top_k = top_k,
                            .chooser = chooser,
                            .visits = visits};
}

void Moe::sort_and_append(Program& program, Call& call, const Routing& routing) const {
  call.visits.sort(routing, call.x.count(), routed_, program.array<int32_t>(size_t(routed_)));
  append_routed(program, call);
}

void Moe::append_routed(Program& program, const Call& call) const {
  const Visits& visits = call.visits;
  const int shared_rows = call.shared_hidden.rows;
  const Routed::Load gate_up_load{.experts = visits.used, .visits = visits.count, .tallest = visits.tallest};
  const Routed::Load down_load{.experts = visits.used + has_shared(),
                               .visits = visits.count + shared_rows,
                               .tallest = std::max({visits.tallest, shared_rows, 1})};

  const Knobs& down_knobs = knobs_for(down_knobs_, size_t(down_load.experts), down_load.tallest);
  Routed& down = program.make<Routed>(program, call, down_knobs, nullptr);
  if (gate_up_load.experts > 0) {
    const Knobs& knobs = knobs_for(gate_up_knobs_, size_t(gate_up_load.experts), gate_up_load.tallest);
    program.make<Routed>(program, call, knobs, &down).append_to(program, gate_up_load);
  }
  if (down_load.experts > 0) down.append_to(program, down_load);
  program.make<Mixer>(program, call, down_knobs).append_to(program);
}

}  // namespace intelgemm
