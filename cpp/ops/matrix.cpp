#include "ops/matrix.h"

#include <cstring>
#include <stdexcept>

#include "schedule/shares.h"

namespace intelgemm {

Matrix::Matrix(const Format& format, int64_t oc, int64_t ic, const float* bias, const Placement& placement,
               std::vector<int32_t> order, bool is_rotated)
    : ic_(int(ic)), order_(std::move(order)) {
  if (ic < 1 || ic > kMaxIc || oc < 1 || oc > kMaxOc) throw std::invalid_argument("matrix size out of range");
  const int quads = int(ceil_div(ic, kQuadInputs)), panels = int(ceil_div(oc, kPanelWidth));
  for (int node = 0; node < int(placement.node_ends.size()); ++node) {
    const auto [first, last] =
        placement.only_node < 0 ? panels_of_node(panels, placement.node_ends, size_t(node), placement.number)
                                : Range(0, node == placement.only_node ? panels : 0);
    if (first == last) continue;
    Slab slab{nullptr, &format, first,           last - first, quads,
              int(oc), node,    bias != nullptr, is_rotated,   order_.empty() ? nullptr : order_.data()};
    slab.data =
        memory_.emplace_back(size_t(slab.bytes() + slab.overhang_bytes()), placement.homes[size_t(node)])
            .data();
    std::memset(slab.data + slab.bytes(), 0, size_t(slab.overhang_bytes()));
    if (slab.channels(slab.panels - 1) < kPanelWidth)
      std::memset(slab.at(slab.panels - 1), 0, size_t(slab.panel_bytes()));
    for (int panel = 0; bias && panel < slab.panels; ++panel)
      std::memcpy(slab.trailer(panel) + kLine, bias + slab.first_channel(panel),
                  size_t(slab.channels(panel)) * sizeof(float));
    slabs_.push_back(slab);
  }
}

void Matrix::pack(const Plain& rows, const float* scale, int64_t first, int64_t end) {
  for (const Slab& slab : slabs_) {
    for (int panel = 0; panel < slab.panels; ++panel) {
      const int64_t row = slab.first_channel(panel) - first;
      if (row >= 0 && first + row < end)
        pack_panel(slab, panel, format().rows_from(rows, row, ic_), scale + row);
    }
  }
}

void Matrix::pack_panel(const Slab& slab, int panel, const Plain& rows, const float* scale) {
  format().pack(format(), rows, slab.channels(panel), ic_, slab.at(panel));
  std::memcpy(slab.trailer(panel), scale, size_t(slab.channels(panel)) * sizeof(float));
}

void Matrix::unpack(const Plain* rows, float* scale, float* bias) const {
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

}  // namespace intelgemm
