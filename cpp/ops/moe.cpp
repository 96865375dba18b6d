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

struct ToQuantize {
  Rows row;
  Encoding encoding;
  uint8_t* to;
};

// Appends a stage that quantizes what row_of(index) gives. No row has over `widest` values.
template <class RowOf>
void append_quantizing_stage(Program& program, const Knobs& knobs, Rounding rounding, int count, int widest,
                             RowOf row_of) {
  Workspace& workspace = program.workspace();
  workspace.reserve_private(2 * round_up(widest, kLineFloats) * kFloatBytes);
  auto quantize = [&workspace, &kernels = *knobs.kernels, rounding, row_of](int seat, int index) {
    const ToQuantize work = row_of(index);
    auto* const scratch = reinterpret_cast<float*>(workspace.private_memory(seat));
    quantize_once(kernels, work.row, rounding, work.encoding, scratch, work.to);
  };
  append_loop(program, "quantize", count, knobs.threads, quantize);
}

}  // namespace

void Moe::ExpertSizes::take_in(std::initializer_list<Slab> slabs, int ic) {
  int panels = 0;
  for (const Slab& slab : slabs) {
    if (slab.panels == 0) continue;
    if (encoding && !(*encoding == Encoding::of(slab))) mixes_encodings = true;
    encoding = Encoding::of(slab);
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
  for (int node = 0; node < nodes_; ++node) {
    for (int expert = 0; expert < routed_; ++expert) {
      const MlpSlabs& slabs = slabs_of(node, expert);
      gate_up_sizes_.take_in({slabs.gate, slabs.up}, ic());
      gate_up_sizes_.routed_bytes += bytes_of(slabs.gate) + bytes_of(slabs.up);
      down_sizes_.take_in({slabs.down}, slabs.width);
      down_sizes_.routed_bytes += bytes_of(slabs.down);
      hidden_floats_ = std::max(hidden_floats_, slabs.hidden_floats());
    }
    if (!has_shared()) continue;
    const MlpSlabs& shared = slabs_of(node, shared_expert());
    down_sizes_.take_in({shared.down}, shared.width);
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
  const int64_t for_down = nodes_ > 1 ? quantized_row_bytes(down_sizes_.extent.widest) : 0;
  auto visit_bytes = [&](int64_t hidden_floats) { return kFloatBytes * (hidden_floats + oc(0)) + for_down; };
  const int shared_floats = has_shared() ? experts_.back().hidden_floats() : 0;
  return routing.top_k * visit_bytes(hidden_floats_) + visit_bytes(shared_floats) + encoded_bytes(ic()) +
         quantized_row_bytes(ic());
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

// Each row goes to several experts on each node, which then only have to encode it.
Rows Moe::append_quantizing(Program& program, const Rows& x) const {
  const Knobs& knobs = gate_up_knobs_.back()->for_rows(x.count());
  const View quantized = program.floats(x.count(), int(quantized_row_bytes(ic()) / kFloatBytes));
  auto row_of = [this, x, quantized](int row) {
    return ToQuantize{
        .row = x.row_range(row, 1), .encoding = *gate_up_sizes_.encoding, .to = quantized.at(row)};
  };
  append_quantizing_stage(program, knobs, rounding_, x.count(), ic(), row_of);
  return Rows::quantized(quantized, ic());
}

// Likewise, every node needs each row between the two multiplies.
void Moe::append_quantizing_for_down(Program& program, const Call& call, const Knobs& knobs) const {
  auto row_of = [this, &call](int index) {
    const int shared_row = index - call.visits.count;
    const bool is_shared = shared_row >= 0;
    const MlpWeights& expert = experts_[is_shared ? shared_expert() : call.visits.expert_of(index)];
    const View hidden =
        is_shared ? call.shared_hidden.row_range(shared_row, 1) : call.hidden.row_range(index, 1);
    return ToQuantize{.row = expert.nodes()[0].rows_for_down(hidden),
                      .encoding = expert.down_encoding(),
                      .to = call.for_down.at(is_shared ? call.slots() + shared_row : index)};
  };
  const int count = call.visits.count + call.shared_hidden.rows;
  append_quantizing_stage(program, knobs, rounding_, count, down_sizes_.extent.widest, row_of);
}

// Appends the shared expert's gate and up, and takes the memory for all that follows.
Moe::Call& Moe::start_call(Program& program, const Rows& x, Output out, int top_k,
                           const Chooser* chooser) const {
  const int rows = x.count();
  const int slots = rows * top_k;
  View shared_hidden{};
  if (has_shared())
    shared_hidden = experts_.back().append_gate_up(program, shared_knobs_->for_rows(rows), rounding_, x);
  const bool quantizes_once = rows > kMaxDecodeRows && top_k * nodes_ > 1 && !gate_up_sizes_.mixes_encodings;
  const Rows for_experts = quantizes_once ? append_quantizing(program, x) : x;
  const View hidden = program.floats(slots, hidden_floats_);
  const View results = program.floats(slots + shared_hidden.rows, oc(0));
  const bool has_several_readers = rows > kMaxDecodeRows && nodes_ > 1;
  const int quantized_floats = int(quantized_row_bytes(down_sizes_.extent.widest) / kFloatBytes);
  const View for_down = program.floats(has_several_readers ? results.rows : 0, quantized_floats);
  const Visits visits(program.array<uint8_t>(size_t(Visits::bytes(slots))), slots);
  void* const memory = program.memory()->allocate(sizeof(Call), alignof(Call));
  return *new (memory) Call{.moe = *this,
                            .x = for_experts,
                            .out = out,
                            .hidden = hidden,
                            .shared_hidden = shared_hidden,
                            .for_down = for_down,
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
  if (down_load.experts > 0 && call.for_down.rows > 0) append_quantizing_for_down(program, call, down_knobs);
  if (down_load.experts > 0) down.append_to(program, down_load);
  program.make<Mixer>(program, call, down_knobs).append_to(program);
}

}  // namespace intelgemm
