#include "ops/moe_stages.h"

#include <algorithm>
#include <memory_resource>
#include <new>

#include "ops/span_list.h"
#include "runtime/float_mode.h"
#include "runtime/loader.h"
#include "schedule/nodes.h"

namespace intelgemm {
namespace {

// What Moe::Routed::choose needs: the visits, the ids and weights that they come from, and scratch.
int64_t choosing_bytes(int top_k, int experts) {
  return Visits::bytes(top_k) + top_k * int64_t(sizeof(int64_t) + sizeof(float)) +
         experts * int64_t(sizeof(int32_t));
}

}  // namespace

// A seat's list of products. Room for its blocks and products follows it, and then room for choosing.
// It lives in the workspace, so its members are made in place and never destroyed.
struct alignas(kLine) Moe::Routed::SeatList {
  Label label;
  Visits visits;
  std::pmr::monotonic_buffer_resource memory;
  Products products;
};

Moe::Routed::Routed(Program& program, const Call& call, const Knobs& knobs, const Routed* down)
    : call_(call),
      down_(down),
      workspace_(program.workspace()),
      node_ends_(program.team().node_ends),
      multiplier_(program, knobs, call.moe.rounding_) {}

void Moe::Routed::append_to(Program& program, const Load& load) {
  constexpr int kMatricesOfAnMlp = 3;
  const Moe& moe = call_.moe;
  reserve_memory(program, load);

  Stage stage = multiplier_.stage_of(*this);
  stage.description = {Lines(this, this + 1), call_.lines()};
  if (!chooses()) stage.description[2] = Lines(call_.visits.experts, Visits::bytes(call_.slots()));
  const int64_t weights_per_expert = moe.weights_ / int64_t(moe.experts_.size());
  stage.products = load.visits * weights_per_expert * matrices_per_expert() / kMatricesOfAnMlp;
  stage.bytes = weight_bytes(load.experts);
  weights_.shares = stage.shares;
  weights_.unknown = int(std::min<int64_t>(stage.bytes / kLine / stage.shares, 1 << 30));
  program.append(stage, &weights_);
}

// Reserves enough for any routing within the load.
void Moe::Routed::reserve_memory(Program& program, const Load& load) {
  const Moe& moe = call_.moe;
  const ExpertSizes& sizes = is_gate_up() ? moe.gate_up_sizes_ : moe.down_sizes_;
  const int planes = multiplier_.planes();
  const int block_rows = multiplier_.knobs().block_rows / planes;
  const int blocks = load.experts + (load.tallest > block_rows ? load.visits / block_rows : 0);
  // Each matrix may want the rows in an encoding of its own.
  const int copies = sizes.mixes_encodings ? matrices_per_expert() : 1;
  shares_row_ = is_gate_up() && call_.x.count() == 1 && load.tallest == 1 && !sizes.mixes_encodings;

  Extent extent = sizes.extent;
  extent.rows = shares_row_ ? 1 : copies * load.visits;
  extent.blocks = shares_row_ ? 1 : copies * blocks;
  extent.panels *= blocks;
  extent.tallest = std::min(load.tallest, block_rows) * planes;
  multiplier_.prepare(program, extent, /*has_one_list=*/false);

  most_blocks_ = extent.blocks;
  most_products_ = matrices_per_expert() * blocks * moe.nodes_;
  list_bytes_ = round_up(most_blocks_ * sizeof(RowBlock) + most_products_ * sizeof(Product), kLine);
  program.workspace().lists.reserve(int64_t(sizeof(SeatList)) + list_bytes_ +
                                    choosing_bytes(call_.top_k, moe.routed_));
}

// About what it reads with so many experts in use.
int64_t Moe::Routed::weight_bytes(int experts) const {
  const Moe& moe = call_.moe;
  if (is_gate_up()) return experts * moe.gate_up_sizes_.routed_bytes / moe.routed_;
  const int routed = moe.has_shared() ? experts - 1 : experts;
  return routed * moe.down_sizes_.routed_bytes / moe.routed_ + moe.shared_down_bytes_;
}

void Moe::Routed::run(int seat, Claim& claim) const {
  const Range nodes = nodes_of(claim.share());
  SeatList& list = *workspace_.lists.of<SeatList>(seat);
  const bool is_stale = list.label.change_to({.stage = claim.serial(), .contents = nodes.first});
  if (is_stale) make_list(list, nodes);
  if (chooses() && claim.share() == 0) {
    const bool is_first_writer = call_.written_in.exchange(claim.serial()) != claim.serial();
    if (is_first_writer) call_.visits.copy_lists(list.visits);
  }

  // The thread loads these weights while it waits for the rows, and down's once it is done.
  const bool looks_ahead = is_gate_up() && !claim.is_taken_over();
  if (looks_ahead && multiplier_.knobs().share_rows)
    expect_weights(list.visits, nodes, claim.loader(), claim.serial());
  multiplier_.run(list.products, seat, claim);
  const uint64_t down_stage = claim.serial() + (call_.for_down.rows > 0 ? 2 : 1);
  if (looks_ahead) down_->expect_weights(list.visits, nodes, claim.loader(), down_stage);
}

void Moe::Routed::rehearse(int) const {
  Lines(this, this + 1).fetch();
  call_.lines().fetch();
  Lines(&call_.moe, &call_.moe + 1).fetch();
  if (chooses()) call_.chooser->rehearse();
}

// The nodes whose weights a share reads. There are none if the experts do not reach the share's node.
inline Range Moe::Routed::nodes_of(int share) const {
  const Peers peers = peers_of(share, multiplier_.knobs().threads, node_ends_);
  const int nodes = call_.moe.nodes_;
  return peers.take_all_nodes ? Range(0, nodes) : Range(peers.node, std::min(peers.node + 1, nodes));
}

// Routes the call's only row.
Visits Moe::Routed::choose(uint8_t* memory) const {
  const DefaultFloatMode mode;
  const int top_k = call_.top_k;
  Visits visits(memory, top_k);
  auto* const ids = reinterpret_cast<int64_t*>(memory + Visits::bytes(top_k));
  auto* const weights = reinterpret_cast<float*>(ids + top_k);
  auto* const scratch = reinterpret_cast<int32_t*>(weights + top_k);
  call_.chooser->choose(*multiplier_.knobs().kernels, /*row=*/0, ids, weights);
  visits.sort({.ids = ids, .weights = weights, .top_k = top_k}, /*row_count=*/1, call_.moe.routed_, scratch);
  return visits;
}

void Moe::Routed::make_list(SeatList& list, Range nodes) const {
  const Moe& moe = call_.moe;
  uint8_t* const room = reinterpret_cast<uint8_t*>(&list + 1);
  new (&list.visits) Visits(chooses() ? choose(room + list_bytes_) : call_.visits);
  const Visits& visits = list.visits;
  for (int node = nodes.first; node < nodes.second; ++node) {
    for (int i = 0; i < visits.used; ++i)
      Lines(&moe.slabs_of(node, visits.experts[i].expert), sizeof(MlpSlabs)).fetch();
  }

  new (&list.memory) std::pmr::monotonic_buffer_resource(room, size_t(list_bytes_));
  Products& products = *new (&list.products) Products(&list.memory, multiplier_.knobs(), multiplier_.planes(),
                                                      size_t(most_blocks_), size_t(most_products_));
  if (nodes.first < nodes.second) {
    if (is_gate_up()) {
      add_gate_up_products(products, visits, nodes);
    } else {
      add_down_products(products, visits, nodes);
    }
  }
  products.finish();
}

void Moe::Routed::add_gate_up_products(Products& products, const Visits& visits, Range nodes) const {
  const Moe& moe = call_.moe;
  if (shares_row_) products.take(call_.x);
  for (int i = 0; i < visits.used; ++i) {
    const auto [expert, first, count] = visits.experts[i];
    if (!shares_row_) products.take(call_.x.picked(visits.rows + first, count));
    const View hidden = call_.hidden.row_range(first, count);
    for (int node = nodes.first; node < nodes.second; ++node)
      moe.slabs_of(node, expert).add_gate_up(products, hidden);
  }
}

void Moe::Routed::add_down_products(Products& products, const Visits& visits, Range nodes) const {
  const Moe& moe = call_.moe;
  auto add = [&](int expert, const View& hidden, int first_result) {
    const MlpSlabs& slabs = moe.slabs_of(nodes.first, expert);
    if (call_.for_down.rows > 0) {
      products.take(Rows::quantized(call_.for_down.row_range(first_result, hidden.rows), slabs.width));
    } else {
      products.take(slabs.rows_for_down(hidden));
    }
    const View results = call_.results.row_range(first_result, hidden.rows);
    for (int node = nodes.first; node < nodes.second; ++node)
      products.times(moe.slabs_of(node, expert).down, results);
  };
  for (int i = 0; i < visits.used; ++i) {
    const auto [expert, first, count] = visits.experts[i];
    add(expert, call_.hidden.row_range(first, count), first);
  }
  if (moe.has_shared()) add(moe.shared_expert(), call_.shared_hidden, call_.slots());
}

// Tells a seat's look-ahead of this multiply's weights on these nodes.
void Moe::Routed::expect_weights(const Visits& visits, Range nodes, Loader& loader, uint64_t stage) const {
  const Moe& moe = call_.moe;
  SpanList spans(multiplier_.knobs(), node_ends_, loader.expected_spans(), Lookahead::kMaxSpans);
  for (int node = nodes.first; node < nodes.second; ++node) {
    for (int i = 0; i < visits.used; ++i) {
      const MlpSlabs& slabs = moe.slabs_of(node, visits.experts[i].expert);
      if (is_gate_up()) {
        spans.add(slabs.gate);
        spans.add(slabs.up);
      } else {
        spans.add(slabs.down);
      }
    }
    if (!is_gate_up() && moe.has_shared()) spans.add(moe.slabs_of(node, moe.shared_expert()).down);
  }
  loader.expect(stage, spans.weights());
}

Moe::Mixer::Mixer(Program& program, const Call& call, const Knobs& knobs)
    : call_(call),
      workspace_(program.workspace()),
      kernels_(*knobs.kernels),
      pieces_per_row_(ceil_div(call.out.columns, kPieceColumns)),
      shares_(int(std::min<int64_t>(knobs.threads, pieces_per_row_ * call.out.rows))) {}

void Moe::Mixer::append_to(Program& program) const {
  const int most_terms = call_.top_k + 2;  // with the shared expert, and what the output holds
  program.workspace().reserve_private(most_terms * int64_t(sizeof(Term)));
  const Lines slots(call_.visits.places, call_.visits.weights + call_.slots());
  program.append({.task = this,
                  .shares = shares_,
                  .chunks = 1,
                  .description = {Lines(this, this + 1), call_.lines(), slots}});
}

void Moe::Mixer::run(int seat, Claim& claim) const {
  const DefaultFloatMode mode;
  const Output& out = call_.out;
  Term* const terms = reinterpret_cast<Term*>(workspace_.private_memory(seat));
  const int64_t pieces = pieces_per_row_ * out.rows;
  const int64_t share_end = pieces * (claim.share() + 1) / shares_;
  int64_t piece = pieces * claim.share() / shares_;
  while (piece < share_end) {
    const int row = int(piece / pieces_per_row_);
    const int64_t row_start = row * pieces_per_row_;
    const int64_t end = std::min(share_end, row_start + pieces_per_row_);
    const int64_t first_column = (piece - row_start) * kPieceColumns;
    const int64_t end_column = std::min<int64_t>(out.columns, (end - row_start) * kPieceColumns);
    const int count = list_terms(row, terms);
    kernels_.mix(terms, count, first_column, end_column, out.dtype, out.at(row));
    piece = end;
  }
}

void Moe::Mixer::rehearse(int) const {
  Lines(this, this + 1).fetch();
  call_.lines().fetch();
  if (call_.chooser && call_.shared_hidden.rows > 0) call_.chooser->rehearse();
}

// Returns how many there are.
inline int Moe::Mixer::list_terms(int row, Term* terms) const {
  int count = 0;
  auto add = [&](const float* values, float weight) {
    terms[count] = {.values = values, .weight = weight};
    ++count;
  };
  if (call_.out.adds) add(call_.out.floats(row), 1.0f);
  for (int slot = row * call_.top_k; slot < (row + 1) * call_.top_k; ++slot) {
    const int visit = call_.visits.places[slot];
    if (visit >= 0) add(call_.results.floats(visit), call_.visits.weights[slot]);
  }
  if (call_.shared_hidden.rows > 0) {
    const float weight = call_.chooser ? call_.chooser->shared_weight(kernels_, row) : 1.0f;
    add(call_.results.floats(call_.slots() + row), weight);
  }
  return count;
}

}  // namespace intelgemm
