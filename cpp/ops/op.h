// An op is a computation on rows, together with its weights. It runs nothing itself: it appends stages to
// a program. So the same op serves a layer that is called alone, and a longer program.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <numeric>
#include <vector>

#include "ops/matrix.h"
#include "ops/multiply.h"
#include "ops/routing.h"
#include "ops/rows.h"
#include "program/program.h"
#include "runtime/lines.h"
#include "schedule/knobs.h"

namespace intelgemm {

using MatrixPtr = std::shared_ptr<const Matrix>;
using KnobTablePtr = std::shared_ptr<const KnobTable>;

class Op {
 public:
  virtual ~Op() = default;

  int ic() const { return ic_; }
  int outputs() const { return outputs_; }
  int oc(int output) const { return output == 0 ? first_oc_ : other_ocs_[size_t(output) - 1]; }
  int64_t all_ocs() const {
    return std::accumulate(other_ocs_.begin(), other_ocs_.end(), int64_t(first_oc_));
  }

  // Appends its stages. `outs` has a view for each output. No view overlaps another. One overlaps x only if
  // the op has read x by the stage that writes it, as an MLP has.
  virtual void append(Program& program, const Rows& x, const Output* outs, const Routing& routing) const = 0;
  // The most memory that a row needs while the op runs.
  virtual int64_t scratch_per_row(const Routing& routing) const = 0;
  // The op and the lists that `append` reads, for prefetching.
  virtual std::array<Lines, 2> objects() const = 0;

  // How many weights it holds.
  virtual int64_t weights() const = 0;

  virtual bool takes_routing() const { return false; }
  // Whether its first stage reads the same weights in every call.
  virtual bool starts_with_fixed_weights() const { return true; }
  // Throws std::invalid_argument unless the routing of this many rows can be used.
  virtual void check(const Routing& /* routing */, int64_t /* rows */) const {}

 protected:
  Op(Rounding rounding, int64_t ic, const std::vector<int>& ocs)
      : rounding_(rounding),
        ic_(int(ic)),
        outputs_(int(ocs.size())),
        first_oc_(ocs.at(0)),
        other_ocs_(ocs.begin() + 1, ocs.end()) {}

  // The most bytes that a row takes once any family has encoded it.
  int64_t encoded_bytes(int64_t width) const {
    return (rounding_ == Rounding::int8_plus ? 6 : 4 * planes_of(rounding_)) * width;
  }

  const Rounding rounding_;

 private:
  const int ic_;
  const int outputs_;
  const int first_oc_;  // apart from the others, to save most calls a cache miss
  const std::vector<int> other_ocs_;
};

using OpPtr = std::shared_ptr<const Op>;

}  // namespace intelgemm
