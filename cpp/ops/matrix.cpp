#include "ops/matrix.h"

#include <cstring>
#include <stdexcept>

#include "schedule/shares.h"

namespace intelgemm {

Matrix::Matrix(const Format& format, const int8_t* weights, const float* scale, const float* bias, int64_t oc,
               int64_t ic, const std::vector<int>& node_ends, const std::vector<Home>& homes)
    : ic_(int(ic)) {
  if (ic < 1 || ic > kMaxIc || oc < 1 || oc > kMaxOc) throw std::invalid_argument("matrix size out of range");
  const int quads = int(ceil_div(ic, kQuadInputs));
  for (size_t node = 0; node < node_ends.size(); ++node) {
    const auto [first, last] = panels_of_node(int(ceil_div(oc, kPanelWidth)), node_ends, node);
    if (first == last) continue;
    Slab slab{nullptr, &format, first, last - first, quads, int(oc), int(node), bias != nullptr};
    slab.data = memory_.emplace_back(size_t(slab.bytes() + slab.overhang_bytes()), homes[node]).data();
    std::memset(slab.data + slab.bytes(), 0, size_t(slab.overhang_bytes()));
    slabs_.push_back(slab);

    for (int panel = 0; panel < slab.panels; ++panel) {
      const int64_t row = slab.first_channel(panel);
      const int channels = slab.channels(panel);
      if (channels < kPanelWidth) std::memset(slab.at(panel), 0, size_t(slab.panel_bytes()));
      format.pack(weights + row * ic, channels, ic, slab.at(panel));
      std::memcpy(slab.trailer(panel), scale + row, size_t(channels) * sizeof(float));
      if (bias) std::memcpy(slab.trailer(panel) + kLine, bias + row, size_t(channels) * sizeof(float));
    }
  }
}

void Matrix::unpack(int8_t* weights, float* scale, float* bias) const {
  for (const Slab& slab : slabs_) {
    for (int panel = 0; panel < slab.panels; ++panel) {
      const int64_t row = slab.first_channel(panel);
      const size_t bytes = size_t(slab.channels(panel)) * sizeof(float);
      if (scale) std::memcpy(scale + row, slab.trailer(panel), bytes);
      if (bias && slab.has_bias) std::memcpy(bias + row, slab.trailer(panel) + kLine, bytes);
      if (weights) slab.format->unpack(slab.at(panel), slab.channels(panel), ic_, weights + row * ic_);
    }
  }
}

}  // namespace intelgemm
