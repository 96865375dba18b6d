// A mixture of experts. All the experts in use go into the same two multiplies, so any routing is balanced.
// A last stage adds up each row.
//
// The shared expert's gate and up come first, in a stage of their own. They are known before the routing is,
// so they can be loaded ahead. Each thread lists the routed experts' products for itself, and only those on
// its node, so nobody waits for the caller to do that.
#pragma once

#include "ops/mlp.h"

namespace intelgemm {

// Routes a row, on each thread that needs to know. All of them get the same answer.
class Chooser {
 public:
  virtual void choose(const Kernels& kernels, int row, int64_t* ids, float* weights) const = 0;
  virtual float shared_weight(const Kernels& kernels, int row) const = 0;
  virtual void rehearse() const = 0;

 protected:
  ~Chooser() = default;
};

class Moe final : public Op {
 public:
  // The shared expert, if there is one, comes last, and `shared_first` has the knobs for its gate and up.
  // `first[i]` and `second[i]` are the knobs for 2^i experts in use, and the last ones for any more.
  Moe(Rounding rounding, std::vector<MlpWeights> experts, KnobTablePtr shared_first,
      std::vector<KnobTablePtr> first, std::vector<KnobTablePtr> second);

  void append(Program& program, const Rows& x, const Output* outs, const Routing& routing) const override;
  // The same, for a routing that the stages so far will write.
  void append_later(Program& program, const Rows& x, const Output& out, const Chooser& chooser,
                    const Routing& routing) const;
  // The same for one row, with stages that do not depend on which experts it gets.
  void append_chosen(Program& program, const Rows& x, Output out, const Chooser& chooser, int top_k) const;

  int64_t scratch_per_row(const Routing& routing) const override;
  int64_t weights() const override { return weights_; }
  std::array<Lines, 2> objects() const override { return {Lines(this, this + 1), Lines(first_)}; }
  bool takes_routing() const override { return true; }
  bool starts_with_fixed_weights() const override { return has_shared(); }
  void check(const Routing& routing, int64_t rows) const override;

 private:
  struct Call;
  class Routed;
  class Mixer;

  bool has_shared() const { return shared_first_ != nullptr; }
  const MlpSlabs& slabs_of(int node, int expert) const {
    return slabs_[size_t(node) * experts_.size() + size_t(expert)];
  }
  Call& start(Program& program, const Rows& x, Output out, int top_k, const Chooser* chooser) const;
  void sort_and_append(Program& program, Call& call, const Routing& routing) const;
  void append_routed(Program& program, const Call& call) const;

  const std::vector<MlpWeights> experts_;
  const KnobTablePtr shared_first_;
  const int routed_;
  int nodes_ = 0;
  std::vector<MlpSlabs> slabs_;          // [node][expert], so that a thread finds its own with one miss
  Extent first_extent_, second_extent_;  // the most of any one expert, for one block of rows
  int hidden_floats_ = 0;                // of the widest routed expert
  int64_t weights_ = 0;
  int64_t first_bytes_ = 0, second_bytes_ = 0, shared_bytes_ = 0;  // the last is the shared expert's down
  const std::vector<KnobTablePtr> first_, second_;
};

}  // namespace intelgemm
