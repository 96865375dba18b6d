// A mixture of experts. Rows are sorted by expert, so each expert's weights are read once. All the experts
// in use go into the same two multiplies, so any routing is balanced. A last stage adds up each row.
//
// The shared expert's gate and up come first, in a stage of their own. They are known before the routing is,
// so they can be loaded ahead, and the routed experts' first weights are loaded as that stage ends.
#pragma once

#include "ops/mlp.h"

namespace intelgemm {

class Moe final : public Op {
 public:
  // The shared expert, if there is one, comes last, and `shared_first` has the knobs for its gate and up.
  // `first[i]` and `second[i]` are the knobs for 2^i experts in use, and the last ones for any more.
  Moe(Rounding rounding, std::vector<MlpWeights> experts, KnobTablePtr shared_first,
      std::vector<KnobTablePtr> first, std::vector<KnobTablePtr> second);

  void append(Program& program, const Rows& x, const Output* outs, const Routing& routing) const override;
  // The same, for a routing that the stages so far will write.
  void append_later(Program& program, const Rows& x, const Output& out, const Routing& routing) const;

  int64_t scratch_per_row(const Routing& routing) const override;
  int64_t weights() const override { return weights_; }
  std::array<Lines, 2> objects() const override { return {Lines(this, this + 1), Lines(first_)}; }
  bool takes_routing() const override { return true; }
  bool starts_with_fixed_weights() const override { return has_shared(); }
  void check(const Routing& routing, int64_t rows) const override;

 private:
  struct Shared {
    Multiply* first;  // null without a shared expert
    Rows hidden;
  };

  bool has_shared() const { return shared_first_ != nullptr; }
  Shared start_shared(Program& program, const Rows& x) const;
  void append_all(Program& program, const Rows& x, const Output& out, const Routing& routing,
                  const Shared& shared) const;

  const std::vector<MlpWeights> experts_;
  const KnobTablePtr shared_first_;
  const int routed_;
  int64_t hidden_floats_ = 0;  // of the widest routed expert
  int64_t weights_ = 0;
  const std::vector<KnobTablePtr> first_, second_;
};

}  // namespace intelgemm
