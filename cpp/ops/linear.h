// One or more matrices applied to the same rows, in one multiply.
#pragma once

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "ops/multiply.h"
#include "ops/op.h"

namespace intelgemm {

class Linear final : public Op {
 public:
  Linear(Rounding rounding, const std::vector<MatrixPtr>& matrices, KnobTablePtr knobs)
      : Op(rounding, matrices.at(0)->ic(), ocs_of(matrices)), knobs_(std::move(knobs)), matrices_(matrices) {
    for (int index = 0; index < outputs(); ++index) {
      for (const Slab& slab : matrices_[index]->slabs()) parts_.push_back({.slab = slab, .output = index});
    }
    // Sorted now, so that no call has to.
    std::stable_sort(parts_.begin(), parts_.end(),
                     [](const Part& a, const Part& b) { return a.slab.node < b.slab.node; });
  }

  void append(Program& program, const Rows& x, const Output* outs, const Routing&) const override {
    const Knobs& knobs = knobs_->for_rows(x.count());
    Multiply& multiply = Multiply::start(program, knobs, rounding_, /*takes=*/1, /*slabs=*/parts_.size());
    multiply.products().take(x);
    for (const Part& part : parts_) multiply.products().times(part.slab, outs[part.output]);
    multiply.append_to(program);
  }
  int64_t scratch_per_row(const Routing&) const override { return encoded_bytes(ic()); }
  int64_t weights() const override { return ic() * all_ocs(); }
  std::array<Lines, 2> objects() const override { return {Lines(this, &matrices_), Lines(parts_)}; }

 private:
  // A slab, and the index of its matrix.
  struct Part {
    Slab slab;
    int output;
  };

  static std::vector<int> ocs_of(const std::vector<MatrixPtr>& matrices) {
    std::vector<int> ocs;
    for (const MatrixPtr& matrix : matrices) ocs.push_back(matrix->oc());
    return ocs;
  }

  const KnobTablePtr knobs_;
  std::vector<Part> parts_;
  const std::vector<MatrixPtr> matrices_;  // which own the slabs' memory
};

}  // namespace intelgemm
