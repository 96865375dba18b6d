// A packed matrix: a slab of its panels on each of a team's nodes.
#pragma once

#include <vector>

#include "formats/slab.h"
#include "runtime/arena.h"

namespace intelgemm {

class Matrix {
 public:
  // `weights` is [oc, ic], and `bias` may be null. The slab of the team's node i goes to homes[i].
  Matrix(const Format& format, const int8_t* weights, const float* scale, const float* bias, int64_t oc,
         int64_t ic, const std::vector<int>& node_ends, const std::vector<Home>& homes);

  // Any of the three may be null.
  void unpack(int8_t* weights, float* scale, float* bias) const;

  int ic() const { return ic_; }
  int oc() const { return slabs_[0].oc; }
  bool has_bias() const { return slabs_[0].has_bias; }
  const std::vector<Slab>& slabs() const { return slabs_; }
  const std::vector<Allocation>& memory() const { return memory_; }

 private:
  int ic_;
  std::vector<Slab> slabs_;
  std::vector<Allocation> memory_;
};

}  // namespace intelgemm
