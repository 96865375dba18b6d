// A packed matrix: a slab of its panels on each of a team's nodes.
#pragma once

#include <cstring>
#include <stdexcept>

#include "formats/format.h"
#include "runtime/arena.h"
#include "schedule/shares.h"

namespace intelgemm {

// Where a matrix goes. The slab of the team's node i goes to homes[i].
struct Placement {
  const std::vector<int>& node_ends;
  const std::vector<Home>& homes;
  uint32_t number = 0;  // for panels_of_node
  int only_node = -1;   // if set, the matrix is not divided
};

class Matrix {
 public:
  // Its weights are undefined until they are packed. `bias` may be null, and `order` empty; see Slab.
  Matrix(const Format& format, int64_t oc, int64_t ic, const float* bias, const Placement& placement,
         std::vector<int32_t> order = {}, bool is_rotated = false)
      : ic_(int(ic)), order_(std::move(order)) {
    if (ic < 1 || ic > kMaxIc || oc < 1 || oc > kMaxOc) throw std::invalid_argument("bad matrix size");
    const int quads = int(ceil_div(ic, kQuadInputs)), panels = int(ceil_div(oc, kPanelWidth));
    for (int node = 0; node < int(placement.node_ends.size()); ++node) {
      const auto [first, last] = placement.only_node < 0 ? panels_of_node(panels, placement.node_ends,
                                                                          size_t(node), placement.number)
                                                         : Range(0, node == placement.only_node ? panels : 0);
      if (first == last) continue;
      Slab slab{nullptr, &format, first,           last - first, quads,
                int(oc), node,    bias != nullptr, is_rotated,   order_.empty() ? nullptr : order_.data()};
      slab.data = memory_.emplace_back(slab.bytes() + slab.overhang_bytes(), placement.homes[node]).data();
      std::memset(slab.data + slab.bytes(), 0, size_t(slab.overhang_bytes()));
      if (slab.channels(slab.panels - 1) < kPanelWidth)
        std::memset(slab.at(slab.panels - 1), 0, size_t(slab.panel_bytes()));
      for (int panel = 0; bias && panel < slab.panels; ++panel)
        std::memcpy(slab.trailer(panel) + kLine, bias + slab.first_channel(panel),
                    size_t(slab.channels(panel)) * sizeof(float));
      slabs_.push_back(slab);
    }
  }

  // The channels [first, end), where `first` starts a panel. `rows` and `scale` start at that channel.
  void pack(const Plain& rows, const float* scale, int64_t first = 0, int64_t end = kMaxOc) {
    for (const Slab& slab : slabs_) {
      for (int panel = 0; panel < slab.panels; ++panel) {
        const int64_t at = slab.first_channel(panel) - first;
        if (at >= 0 && first + at < end)
          pack_panel(slab, panel, format().rows_from(rows, at, ic_), scale + at);
      }
    }
  }

  // `rows` and `scale` start at the panel's first channel.
  void pack_panel(const Slab& slab, int panel, const Plain& rows, const float* scale) {
    format().pack(format(), rows, slab.channels(panel), ic_, slab.at(panel));
    std::memcpy(slab.trailer(panel), scale, size_t(slab.channels(panel)) * sizeof(float));
  }

  // Any of the three may be null.
  void unpack(const Plain* rows, float* scale, float* bias) const {
    for (const Slab& slab : slabs_) {
      for (int panel = 0; panel < slab.panels; ++panel) {
        const int64_t row = slab.first_channel(panel);
        const size_t bytes = size_t(slab.channels(panel)) * sizeof(float);
        if (scale) std::memcpy(scale + row, slab.trailer(panel), bytes);
        if (bias && slab.has_bias) std::memcpy(bias + row, slab.trailer(panel) + kLine, bytes);
        if (rows)
          format().unpack(format(), slab.at(panel), slab.channels(panel), ic_,
                          format().rows_from(*rows, row, ic_));
      }
    }
  }

  const Format& format() const { return *slabs_[0].format; }
  const std::vector<int32_t>& order() const { return order_; }
  int ic() const { return ic_; }
  int oc() const { return slabs_[0].oc; }
  bool has_bias() const { return slabs_[0].has_bias; }
  const std::vector<Slab>& slabs() const { return slabs_; }
  const std::vector<Allocation>& memory() const { return memory_; }

 private:
  int ic_;
  std::vector<int32_t> order_;
  std::vector<Slab> slabs_;
  std::vector<Allocation> memory_;
};

}  // namespace intelgemm
