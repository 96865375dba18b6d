// Packed weights: a range of panels in each node's arena. A panel is its lines of quads, then a
// line of scales, then a line of biases if there are any, so one stream brings in all it needs.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/arena.h"

namespace intelgemm {

constexpr int64_t kMaxIc = 131072;  // 127 * 128 * ic must fit an int32
constexpr int64_t kMaxOc = 1 << 30;

// One node's panels. It says all that a call needs, so that a call follows no further pointer.
struct Slab {
  uint8_t* weights;
  int first_panel, panels, quads, group;
  int oc;  // of the whole matrix
  bool has_bias;
  int64_t panel_bytes() const { return int64_t(quads + 1 + has_bias) * kLine; }
};

class Matrix {
 public:
  // `weights` is [oc, ic], and `bias` may be null. Group g's panels go to homes[g].
  Matrix(const int8_t* weights, const float* scale, const float* bias, int64_t oc, int64_t ic,
         const std::vector<int>& group_ends, const std::vector<Home>& homes);

  // Any of the three may be null.
  void unpack(int8_t* weights, float* scale, float* bias) const;

  int64_t ic() const { return ic_; }
  int64_t oc() const { return slabs_[0].oc; }
  bool has_bias() const { return slabs_[0].has_bias; }
  const std::vector<Slab>& slabs() const { return slabs_; }
  const std::vector<Allocation>& memory() const { return memory_; }

 private:
  int64_t ic_;
  std::vector<Slab> slabs_;
  std::vector<Allocation> memory_;
};

}  // namespace intelgemm
