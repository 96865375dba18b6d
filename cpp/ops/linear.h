// One or more matrices applied to the same rows, in one multiply.
#pragma once

#include "ops/op.h"

namespace intelgemm {

class Linear final : public Op {
 public:
  Linear(int planes, std::vector<MatrixPtr> matrices, KnobTablePtr knobs);

  void append(Program& program, const Rows& x, const Output* outs, const Routing&) const override;
  int64_t scratch_per_row(const Routing&) const override { return encoded_bytes(ic()); }
  int64_t weights() const override;
  std::array<Lines, 2> objects() const override { return {Lines(this, &matrices_), Lines(parts_)}; }

 private:
  struct Part {
    Slab slab;
    int output;
  };

  const KnobTablePtr knobs_;
  std::vector<Part> parts_;
  const std::vector<MatrixPtr> matrices_;
};

}  // namespace intelgemm
