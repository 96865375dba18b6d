// The stages of a mixture of experts that follow its routing. Only moe.cpp includes this.
#pragma once

#include "ops/moe.h"

namespace intelgemm {

// A *visit* is a row on its way through a routed expert. This sorts the visits by expert, so that each
// expert's weights are read once.
// It does not own its lists, so a thread can make one in its own memory.
struct Visits {
  // Consecutive visits of one expert.
  struct Run {
    int expert, first, count;
  };

  int used = 0, tallest = 0, count = 0;  // the experts, the most visits of one, and all the visits
  Run* runs;                             // one for each expert in use
  int32_t* rows;                         // of each visit
  int32_t* places;                       // for each of the routing's ids, its visit or -1
  float* weights;                        // for each of those ids

  // For `slots` ids in all.
  static int64_t bytes(int64_t slots) { return round_up(slots * int64_t(sizeof(Run) + 12), kLine); }
  Visits(uint8_t* memory, int64_t slots)
      : runs(reinterpret_cast<Run*>(memory)),
        rows(reinterpret_cast<int32_t*>(runs + slots)),
        places(rows + slots),
        weights(reinterpret_cast<float*>(places + slots)) {}

  // For one row with different experts, whose counts are the same whichever those are.
  void copy(const Visits& other) const { std::memcpy(runs, other.runs, size_t(bytes(count))); }

  // Experts come in the order of their first visit. `scratch` has room for a number for each expert.
  void sort(const Routing& routing, int row_count, int experts, int32_t* scratch) {
    const int top_k = int(routing.top_k), slots = row_count * top_k;
    std::memset(scratch, 0xFF, size_t(experts) * sizeof(int32_t));
    int in_use = 0;
    for (int slot = 0; slot < slots; ++slot) {
      const int64_t id = routing.ids[slot];
      if (id < 0) continue;
      if (scratch[id] < 0) runs[scratch[id] = in_use++] = {int(id), 0, 0};
      ++runs[scratch[id]].count;
    }
    used = in_use;
    tallest = count = 0;
    for (Run* run = runs; run != runs + in_use; ++run) {
      scratch[run->expert] = run->first = count;
      count += run->count;
      tallest = std::max(tallest, run->count);
    }
    for (int slot = 0; slot < slots; ++slot) {
      const int64_t id = routing.ids[slot];
      weights[slot] = routing.weights[slot];
      places[slot] = id < 0 ? -1 : scratch[id]++;
      if (id >= 0) rows[places[slot]] = slot / top_k;
    }
  }
};

// What the stages of one call have in common.
struct Moe::Call {
  const Moe& moe;
  Rows x;
  Output out;
  View hidden, shared_hidden;  // a row for each visit, and for each row of x
  View results;                // a row for each visit, and then the shared expert's
  int top_k;
  const Chooser* chooser;  // may be null
  bool is_chosen;          // by it, in the first multiply, which then writes `visits`
  mutable Visits visits;
  alignas(kLinePair) mutable std::atomic<uint64_t> written_in{0};  // a stage, so only one thread writes

  Lines lines() const { return {this, &visits + 1}; }
  int slots() const { return x.count() * top_k; }
};

// One of the two multiplies.
class alignas(kLinePair) Moe::Routed final : public Task {
 public:
  // `second` is null in the second one itself.
  Routed(Program& program, const Call& call, const Knobs& knobs, const Routed* second)
      : call_(call),
        second_(second),
        workspace_(program.workspace()),
        node_ends_(program.team().node_ends),
        multiplier_(program, knobs, call.moe.rounding_) {}

  // For at most so many experts and visits, and so many visits of one expert.
  void append_to(Program& program, int used, int visits, int tallest) {
    const Moe& moe = call_.moe;
    const int planes = multiplier_.planes(), most_rows = multiplier_.knobs().block_rows / planes;
    const int matrices = second_ ? 2 : 1, blocks = used + (tallest > most_rows ? visits / most_rows : 0);
    Extent extent = second_ ? moe.first_extent_ : moe.second_extent_;
    extent.tallest = std::min(tallest, most_rows) * planes;
    extent.panels *= blocks;
    // Each matrix may want the rows in an encoding of its own.
    const int encodings = extent.blocks;
    const bool is_one_block = second_ && call_.x.count() == 1 && tallest == 1 && encodings == 1;
    extent.blocks = is_one_block ? 1 : std::min(encodings, matrices) * blocks;
    extent.rows = is_one_block ? 1 : std::min(encodings, matrices) * visits;
    multiplier_.prepare(program, extent, false);
    shares_row_ = is_one_block;
    blocks_ = extent.blocks;
    products_ = matrices * blocks * moe.nodes_;
    lists_bytes_ = round_up(blocks_ * sizeof(RowBlock) + products_ * sizeof(Product), kLine);
    const int64_t choice_bytes = call_.top_k * 12 + moe.routed_ * 4 + Visits::bytes(call_.top_k);
    program.workspace().lists.reserve(int64_t(sizeof(Listed)) + lists_bytes_ + choice_bytes);

    Stage stage = multiplier_.stage_of(*this);
    stage.description = {Lines(this, this + 1), call_.lines()};
    if (!chooses()) stage.description[2] = Lines(call_.visits.runs, Visits::bytes(call_.slots()));
    stage.products = visits * (moe.weights_ / int64_t(moe.experts_.size())) * matrices / 3;
    const int routed = second_ ? used : used - moe.has_shared();
    stage.bytes = second_ ? routed * moe.first_bytes_ / moe.routed_
                          : routed * moe.second_bytes_ / moe.routed_ + moe.shared_bytes_;
    weights_.shares = stage.shares;
    weights_.unknown = int(std::min<int64_t>(stage.bytes / kLine / stage.shares, 1 << 30));
    program.append(stage, &weights_);
  }

  void run(int seat, Claim& claim) const override {
    const Range nodes = nodes_of(claim.share());
    Listed& listed = *workspace_.lists.of<Listed>(seat);
    if (listed.label.change_to({claim.serial(), nodes.first})) list(listed, nodes);
    if (chooses() && claim.share() == 0 && call_.written_in.exchange(claim.serial()) != claim.serial())
      call_.visits.copy(listed.visits);
    const bool looks_ahead = second_ && !claim.is_taken_over();
    if (looks_ahead && multiplier_.knobs().share_rows)
      expect(listed.visits, nodes, claim.loader(), claim.serial());
    multiplier_.run(listed.products, seat, claim);
    if (looks_ahead) second_->expect(listed.visits, nodes, claim.loader(), claim.serial() + 1);
  }

  void rehearse(int) const override {
    Lines(this, this + 1).fetch();
    call_.lines().fetch();
    Lines(&call_.moe, &call_.moe + 1).fetch();
    if (chooses()) call_.chooser->rehearse();
  }
  const char* name() const override { return "multiply"; }

 private:
  // A seat's own list. Room for the products follows it, and then room for choosing.
  struct alignas(kLine) Listed {
    Label label;
    Visits visits;
    std::pmr::monotonic_buffer_resource memory;
    Products products;
  };

  bool chooses() const { return second_ && call_.is_chosen; }

  // Whose weights the share reads: its own node's, or all if some node has no share.
  Range nodes_of(int share) const {
    const int shares = multiplier_.knobs().threads, nodes = call_.moe.nodes_;
    int node = 0;
    Range peers;
    while ((peers = shares_of_node(shares, node_ends_, node)).second <= share) ++node;
    return peers == Range(0, shares) ? Range(0, nodes) : Range(node, std::min(node + 1, nodes));
  }

  Visits choose(uint8_t* memory) const {
    const DefaultFloatMode mode;
    const int top_k = call_.top_k;
    Visits visits(memory, top_k);
    auto* const ids = reinterpret_cast<int64_t*>(memory + Visits::bytes(top_k));
    auto* const weights = reinterpret_cast<float*>(ids + top_k);
    call_.chooser->choose(*multiplier_.knobs().kernels, 0, ids, weights);
    visits.sort({ids, weights, top_k}, 1, call_.moe.routed_, reinterpret_cast<int32_t*>(weights + top_k));
    return visits;
  }

  void list(Listed& listed, Range nodes) const {
    const Moe& moe = call_.moe;
    uint8_t* const memory = reinterpret_cast<uint8_t*>(&listed + 1);
    auto& visits = *new (&listed.visits) Visits(chooses() ? choose(memory + lists_bytes_) : call_.visits);
    for (int node = nodes.first; node < nodes.second; ++node) {
      for (int i = 0; i < visits.used; ++i)
        Lines(&moe.slabs_of(node, visits.runs[i].expert), sizeof(MlpSlabs)).fetch();
    }
    new (&listed.memory) std::pmr::monotonic_buffer_resource(memory, size_t(lists_bytes_));
    Products& products = *new (&listed.products) Products(
        &listed.memory, multiplier_.knobs(), multiplier_.planes(), size_t(blocks_), size_t(products_));
    if (shares_row_) products.take(call_.x);
    for (int i = 0; nodes.first < nodes.second && i < visits.used; ++i) {
      const auto [expert, first, count] = visits.runs[i];
      const View hidden = call_.hidden.row_range(first, count);
      if (!second_) {
        add_down(products, nodes, expert, hidden, first);
        continue;
      }
      if (!shares_row_) products.take(call_.x.picked(visits.rows + first, count));
      for (int at = nodes.first; at < nodes.second; ++at)
        moe.slabs_of(at, expert).add_first(products, hidden);
    }
    if (!second_ && moe.has_shared() && nodes.first < nodes.second)
      add_down(products, nodes, moe.routed_, call_.shared_hidden, call_.slots());
    products.finish();
  }

  void add_down(Products& products, Range nodes, int expert, const View& hidden, int first_result) const {
    products.take(call_.moe.slabs_of(nodes.first, expert).rows_for_second(hidden));
    for (int node = nodes.first; node < nodes.second; ++node)
      products.times(call_.moe.slabs_of(node, expert).down,
                     call_.results.row_range(first_result, hidden.rows));
  }

  // Tells the seat's look-ahead of this multiply's weights on these nodes.
  void expect(const Visits& visits, Range nodes, Loader& loader, uint64_t stage) const {
    const Moe& moe = call_.moe;
    SpanList spans(multiplier_.knobs(), node_ends_, loader.expected_spans(), Lookahead::kMaxSpans);
    for (int node = nodes.first; node < nodes.second; ++node) {
      for (int i = 0; i < visits.used; ++i) {
        const MlpSlabs& slabs = moe.slabs_of(node, visits.runs[i].expert);
        spans.add(second_ ? slabs.gate : slabs.down);
        if (second_) spans.add(slabs.up);
      }
      if (!second_ && moe.has_shared()) spans.add(moe.slabs_of(node, moe.routed_).down);
    }
    loader.expect(stage, spans.weights());
  }

  const Call& call_;
  const Routed* const second_;
  const Workspace& workspace_;
  const std::vector<int>& node_ends_;
  int blocks_ = 0, products_ = 0;
  int64_t lists_bytes_ = 0;
  bool shares_row_ = false;  // all the experts take the same block
  Multiplier multiplier_;
  Lookahead weights_;  // only their size
};

// Each output row is the sum of its terms, in the order of its ids and then the shared expert.
class alignas(kLinePair) Moe::Mixer final : public Task {
 public:
  Mixer(Program& program, const Call& call, const Knobs& knobs)
      : call_(call), workspace_(program.workspace()), kernels_(*knobs.kernels) {
    per_row_ = ceil_div(call.out.columns, kWidth);
    shares_ = int(std::min<int64_t>(knobs.threads, per_row_ * call.out.rows));
    program.workspace().reserve_own((call.top_k + 2) * int64_t(sizeof(Term)));
    const Lines visits(call.visits.places, call.visits.weights + call.slots());
    program.append({this, shares_, 1, {Lines(this, this + 1), call.lines(), visits}});
  }

  void run(int seat, Claim& claim) const override {
    const DefaultFloatMode mode;
    const Output& out = call_.out;
    Term* const terms = reinterpret_cast<Term*>(workspace_.own(seat));
    const int64_t all = per_row_ * out.rows, end = all * (claim.share() + 1) / shares_;
    for (int64_t at = all * claim.share() / shares_; at < end;) {
      const int row = int(at / per_row_);
      const int64_t stop = std::min(end, (row + 1) * per_row_);
      kernels_.mix(terms, list_terms(row, terms), at % per_row_ * kWidth,
                   std::min<int64_t>(out.columns, (stop - row * per_row_) * kWidth), out.dtype, out.at(row));
      at = stop;
    }
  }
  void rehearse(int) const override {
    Lines(this, this + 1).fetch();
    call_.lines().fetch();
    if (call_.chooser && call_.shared_hidden.rows > 0) call_.chooser->rehearse();
  }
  const char* name() const override { return "mix"; }

 private:
  static constexpr int64_t kWidth = 32;  // shares are made of pieces that are whole lines of any dtype

  int list_terms(int row, Term* terms) const {
    int count = 0;
    if (call_.out.adds) terms[count++] = {call_.out.floats(row), 1.0f};
    for (int slot = row * call_.top_k; slot < (row + 1) * call_.top_k; ++slot) {
      const int place = call_.visits.places[slot];
      if (place >= 0) terms[count++] = {call_.results.floats(place), call_.visits.weights[slot]};
    }
    if (call_.shared_hidden.rows == 0) return count;
    const float weight = call_.chooser ? call_.chooser->shared_weight(kernels_, row) : 1.0f;
    terms[count++] = {call_.results.floats(call_.slots() + row), weight};
    return count;
  }

  const Call& call_;
  const Workspace& workspace_;
  const Kernels& kernels_;
  int64_t per_row_;
  int shares_;
};

}  // namespace intelgemm
