// A mixture of experts. All the experts in use go into the same two multiplies, so any routing is balanced.
// A last stage adds up each row. Many rows are quantized once for all their experts, in a stage of its own.
// On several nodes, so are those between the two multiplies.
//
// The shared expert's gate and up come first, in a stage of their own. They are known before the routing is,
// so they can be loaded ahead. Each thread lists the routed experts' products for itself, and only those on
// its node, so nobody waits for the caller to do that.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <vector>

#include "ops/encoding.h"
#include "ops/mlp.h"
#include "ops/op.h"
#include "ops/routing.h"

namespace intelgemm {

// Routes a row, on each thread that needs to know. All of them get the same answer.
class Chooser {
 public:
  // Writes the row's experts, which all differ, and their weights.
  virtual void choose(const Kernels& kernels, int row, int64_t* ids, float* weights) const = 0;
  virtual float shared_weight(const Kernels& kernels, int row) const = 0;
  // Prefetches what choosing reads, as Task::rehearse does.
  virtual void rehearse() const = 0;

 protected:
  ~Chooser() = default;
};

class Moe final : public Op {
 public:
  // The shared expert, if there is one, comes last, and `shared_knobs` are for its gate and up.
  // Item i of the other two lists is for 2^i experts in use, and the last one for any more.
  Moe(Rounding rounding, std::vector<MlpWeights> experts, KnobTablePtr shared_knobs,
      std::vector<KnobTablePtr> gate_up_knobs, std::vector<KnobTablePtr> down_knobs);

  void append(Program& program, const Rows& x, const Output* outs, const Routing& routing) const override;
  // The same, for a routing that the stages so far will write.
  void append_later(Program& program, const Rows& x, const Output& out, const Chooser& chooser,
                    const Routing& routing) const;
  // The same for one row, with stages that do not depend on which experts it gets.
  void append_chosen(Program& program, const Rows& x, Output out, const Chooser& chooser, int top_k) const;

  int64_t scratch_per_row(const Routing& routing) const override;
  int64_t weights() const override { return weights_; }
  std::array<Lines, 2> objects() const override { return {Lines(this, this + 1), Lines(gate_up_knobs_)}; }
  bool takes_routing() const override { return true; }
  bool starts_with_fixed_weights() const override { return has_shared(); }
  void check(const Routing& routing, int64_t rows) const override;

 private:
  struct Call;
  class Routed;
  class Mixer;

  // The sizes of the experts' matrices in one of the two multiplies.
  struct ExpertSizes {
    Extent extent;                     // the most of any one expert, for one block of rows
    std::optional<Encoding> encoding;  // of the last matrix
    bool mixes_encodings = false;      // the matrices do not all want their rows alike
    int64_t routed_bytes = 0;          // of all the routed experts

    // Widens the extent to these slabs of one expert on one node.
    void take_in(std::initializer_list<Slab> slabs, int ic);
  };

  bool has_shared() const { return shared_knobs_ != nullptr; }
  int shared_expert() const { return routed_; }
  const MlpSlabs& slabs_of(int node, int expert) const {
    return slabs_[size_t(node) * experts_.size() + size_t(expert)];
  }
  void measure_experts();
  Rows append_quantizing(Program& program, const Rows& x) const;
  void append_quantizing_for_down(Program& program, const Call& call, const Knobs& knobs) const;
  Call& start_call(Program& program, const Rows& x, Output out, int top_k, const Chooser* chooser) const;
  void sort_and_append(Program& program, Call& call, const Routing& routing) const;
  void append_routed(Program& program, const Call& call) const;

  const std::vector<MlpWeights> experts_;
  const KnobTablePtr shared_knobs_;
  const int routed_;             // the experts that are not shared
  int nodes_ = 0;                // up to the last that has some expert
  std::vector<MlpSlabs> slabs_;  // [node][expert], so that a thread finds those of its node with one miss
  ExpertSizes gate_up_sizes_;
  ExpertSizes down_sizes_;
  int hidden_floats_ = 0;  // of the widest routed expert
  int64_t weights_ = 0;
  int64_t shared_down_bytes_ = 0;
  const std::vector<KnobTablePtr> gate_up_knobs_;
  const std::vector<KnobTablePtr> down_knobs_;
};

}  // namespace intelgemm
