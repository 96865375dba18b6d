// A mixture of experts. Rows are sorted by expert, so each expert's weights are read once. All the experts
// in use go into the same two multiplies, so any routing is balanced. A third stage adds up each row.
#pragma once

#include "ops/mlp.h"

namespace intelgemm {

class Moe final : public Op {
 public:
  // The shared expert, if there is one, comes last. `first[i]` and `second[i]` are the knobs for
  // 2^i experts in use, and the last ones for any more.
  Moe(int planes, std::vector<MlpWeights> experts, bool has_shared, std::vector<KnobTablePtr> first,
      std::vector<KnobTablePtr> second);

  void append(Program& program, const Rows& x, const Output* outs, const Routing& routing) const override;
  int64_t scratch_per_row(const Routing& routing) const override;
  std::array<Lines, 2> objects() const override { return {Lines(this, this + 1), Lines(first_)}; }
  bool takes_routing() const override { return true; }
  void check(const Routing& routing, int64_t rows) const override;

 private:
  const std::vector<MlpWeights> experts_;
  const bool has_shared_;
  const int routed_;
  int64_t hidden_floats_ = 0;  // of the widest routed expert
  const std::vector<KnobTablePtr> first_, second_;
};

}  // namespace intelgemm
