// The stages of a mixture of experts that follow its routing. Only the mixture's own files include this.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "base/view.h"
#include "ops/moe.h"
#include "ops/multiply.h"
#include "ops/routing.h"
#include "program/program.h"

namespace intelgemm {

// What the stages of one call have in common.
struct Moe::Call {
  const Moe& moe;
  Rows x;
  Output out;
  View hidden;         // gate's and up's outputs, with a row for each visit
  View shared_hidden;  // the shared expert's, with a row for each row of x, or with none
  View for_down;       // those two, gated and quantized, in the order of `results`; or no rows
  View results;        // down's outputs: a row for each slot, filled by visit, and then the shared expert's
  int top_k;
  const Chooser* chooser;  // may be null
  bool is_chosen = false;  // by the chooser, in the multiply by gate and up, which then writes `visits`
  mutable Visits visits;
  // The last stage that wrote `visits`, so that only one thread does.
  alignas(kLinePair) mutable std::atomic<uint64_t> written_in{0};

  Lines lines() const { return {this, &visits + 1}; }
  int slots() const { return x.count() * top_k; }
};

// One of the two multiplies: by the gate and up of the routed experts in use, or by their down and the shared
// expert's. Each thread lists the products on its node for itself.
class alignas(kLinePair) Moe::Routed final : public Task {
 public:
  // Upper bounds on the work.
  struct Load {
    int experts;
    int visits;
    int tallest;  // the visits of one expert
  };

  // The multiply by gate and up is given the one by `down`, whose weights it loads ahead. That one gets null.
  Routed(Program& program, const Call& call, const Knobs& knobs, const Routed* down);
  void append_to(Program& program, const Load& load);

  void run(int seat, Claim& claim) const override;
  void rehearse(int seat) const override;
  const char* name() const override { return "multiply"; }

 private:
  struct SeatList;

  bool is_gate_up() const { return down_ != nullptr; }
  bool chooses() const { return is_gate_up() && call_.is_chosen; }
  int matrices_per_expert() const { return is_gate_up() ? 2 : 1; }

  void reserve_memory(Program& program, const Load& load);
  int64_t weight_bytes(int experts) const;

  Range nodes_of(int share) const;
  Visits choose(uint8_t* memory) const;
  void make_list(SeatList& list, Range nodes) const;
  void add_gate_up_products(Products& products, const Visits& visits, Range nodes) const;
  void add_down_products(Products& products, const Visits& visits, Range nodes) const;
  void expect_weights(const Visits& visits, Range nodes, Loader& loader, uint64_t stage) const;

  const Call& call_;
  const Routed* const down_;
  const Workspace& workspace_;
  const std::vector<int>& node_ends_;
  // What a seat's list has room for.
  int most_blocks_ = 0;
  int most_products_ = 0;
  int64_t list_bytes_ = 0;
  bool shares_row_ = false;  // all the experts take the same block
  Multiplier multiplier_;
  Lookahead weights_;  // only their size
};

// Adds up each output row from its terms, in the order of its ids and then the shared expert.
class alignas(kLinePair) Moe::Mixer final : public Task {
 public:
  Mixer(Program& program, const Call& call, const Knobs& knobs);
  void append_to(Program& program) const;

  void run(int seat, Claim& claim) const override;
  void rehearse(int seat) const override;
  const char* name() const override { return "mix"; }

 private:
  static constexpr int64_t kPieceColumns = 32;  // shares are made of pieces that are whole lines of any dtype

  int list_terms(int row, Term* terms) const;

  const Call& call_;
  const Workspace& workspace_;
  const Kernels& kernels_;
  const int64_t pieces_per_row_;
  const int shares_;
};

}  // namespace intelgemm
