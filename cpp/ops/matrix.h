// A packed matrix: a slab of its panels on each of a team's nodes.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <vector>

#include "formats/format.h"
#include "runtime/arena.h"
#include "schedule/shares.h"

namespace intelgemm {

// Where a matrix goes. The slab of the team's node i goes to homes[i].
struct Placement {
  const std::vector<int>& node_ends;
  const std::vector<Home>& homes;
  uint32_t number = 0;            // for panels_of_node
  int only_node = -1;             // if set, the matrix is not divided
  bool is_touched_later = false;  // by `touch_at_home`, before it is packed
};

// Matrices that share this object share their quantized rows.
struct InputFactors {
  std::vector<float> values;
};

class Matrix {
 public:
  // Nothing is written until its panels are packed. `bias` and `factors` may be null, and `order` empty; see
  // Slab.
  Matrix(const Format& format, int64_t oc, int64_t ic, const float* bias, const Placement& placement,
         std::vector<int32_t> order = {}, bool is_rotated = false,
         std::shared_ptr<const InputFactors> factors = nullptr);

  void pack(const Plain& rows, const float* scale);
  // The same for one panel. `rows` and `scale` start at its first channel.
  void pack_panel(const Slab& slab, int panel, const Plain& rows, const float* scale);
  // Divides each channel's scale by a number of its own.
  void divide_scales(const float* divisors);
  // Copies out the weights, the scales and the biases. Any of the three may be null.
  void unpack(const Plain* rows, float* scale, float* bias) const;

  const Format& format() const { return *slabs_[0].format; }
  const std::vector<int32_t>& order() const { return order_; }
  int ic() const { return ic_; }
  int oc() const { return slabs_[0].oc; }
  bool has_bias() const { return slabs_[0].has_bias; }
  const std::vector<Slab>& slabs() const { return slabs_; }
  const std::vector<Allocation>& memory() const { return memory_; }

 private:
  int ic_;
  std::vector<float> bias_;
  std::vector<int32_t> order_;
  std::shared_ptr<const InputFactors> factors_;
  std::vector<Slab> slabs_;
  std::vector<Allocation> memory_;
};

}  // namespace intelgemm
