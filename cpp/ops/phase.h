// One phase of a layer: some rows times some matrices, balanced over the team as a whole.
// A Linear is one phase, and a gated MLP or a mixture of experts two.
#pragma once

#include <vector>

#include "ops/matrix.h"
#include "ops/meeting.h"
#include "ops/partition.h"
#include "ops/rows.h"
#include "ops/trace.h"
#include "runtime/pages.h"
#include "runtime/team.h"

namespace intelgemm {

struct Output {
  void* data;
  int64_t stride;  // in bytes
  Dtype dtype;
};

// Built by the leader, and then only read until the call ends. Its buffers are kept between calls.
class alignas(kLinePair) Phase final : public Task {
 public:
  explicit Phase(const TeamConfig& team) : group_ends_(team.group_ends) {}

  void begin(const Plan& plan, int planes, Trace* trace);
  // Following calls of `multiply` use these rows.
  void take(const Rows& rows);
  void multiply(const Slab& slab, const Output& out);
  // Sizes the buffers. This is the last step that can throw.
  void seal();

  const Lookahead& weights() const { return weights_; }
  // Writes one or two stages, and returns their end.
  Stage* stages(Stage* to, const Lookahead* then) const;

  // Takes back from the workers' caches what the next call will write.
  void reclaim() const;

  void run(int seat, Claim& claim) const override;

 private:
  // A block of rows.
  struct Input {
    Rows rows;
    int first;  // among all the phase's rows
  };
  struct Segment : Extent {
    Slab slab;
    Output out;
    int input, first_meeting;
  };
  struct Scratch;
  struct Encoder final : Task {
    explicit Encoder(const Phase& owner) : phase(owner) {}
    void run(int seat, Claim& claim) const override;
    const Phase& phase;
  };

  Scratch& scratch(int seat) const;
  Encoded shared_rows(const Input& input) const;
  Encoded rows_for(const Run& run, int seat) const;
  void multiply_run(const Run& run, int seat) const;
  void claim_outputs(const Segment& segment, const Run& run, int panel) const;
  void finish_groups(const Segment& segment, Run run, int panel, const Encoded& x, const Dot& dot) const;
  void finish(const Segment& segment, const Run& run, int panel, const Encoded& x, int32_t* sums) const;
  void list_weights();
  Lines description() const { return {this, &encoder_ + 1}; }

  // What workers read comes first, on as few lines as it fits.
  Plan plan_;
  int planes_ = 1, rows_ = 0, tallest_ = 0, lines_ = 0;
  uint64_t serial_ = 0;
  Trace* trace_ = nullptr;
  int64_t stride_ = 0, scratch_bytes_ = 0, gate_offset_ = 0;
  std::vector<Segment> segments_;
  std::vector<Input> inputs_;
  const std::vector<int>& group_ends_;
  Pages scratch_, shared_x_, shared_scales_, meetings_;
  Encoder encoder_{*this};

  alignas(kLinePair) size_t current_inputs_ = 0;
  int panels_ = 0, widest_ = 0;
  Lookahead weights_;
};

}  // namespace intelgemm
