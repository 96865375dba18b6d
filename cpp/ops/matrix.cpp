#include "ops/matrix.h"

#include <cstring>
#include <stdexcept>
#include <utility>

#include "base/sizes.h"
#include "runtime/float_mode.h"
#include "schedule/nodes.h"

namespace intelgemm {
namespace {

Range panels_on(int node, int panels, const Placement& placement) {
  if (placement.only_node < 0)
    return panels_of_node(panels, placement.node_ends, size_t(node), placement.number);
  return {0, node == placement.only_node ? panels : 0};
}

uint8_t* scales_of(const Slab& slab, int panel) { return slab.trailer(panel); }
uint8_t* biases_of(const Slab& slab, int panel) { return slab.trailer(panel) + kLine; }

// The bytes of a float for each of the panel's channels.
size_t floats_bytes(const Slab& slab, int panel) { return size_t(slab.channels(panel)) * sizeof(float); }

// Clears what kernels read and packing does not write: the overhang, and the last panel's missing channels.
void clear_padding(const Slab& slab) {
  std::memset(slab.data + slab.bytes(), 0, size_t(slab.overhang_bytes()));
  const int last = slab.panels - 1;
  if (slab.channels(last) < kPanelWidth) std::memset(slab.at(last), 0, size_t(slab.panel_bytes()));
}

}  // namespace

Matrix::Matrix(const Format& format, int64_t oc, int64_t ic, const float* bias, const Placement& placement,
               std::vector<int32_t> order, bool is_rotated, std::shared_ptr<const InputFactors> factors)
    : ic_(int(ic)), order_(std::move(order)), factors_(std::move(factors)) {
  if (ic < 1 || ic > kMaxIc || oc < 1 || oc > kMaxOc) throw std::invalid_argument("bad matrix size");
  if (factors_ && int64_t(factors_->values.size()) != ic) throw std::invalid_argument("bad input factors");
  if (bias) bias_.assign(bias, bias + oc);
  for (int node = 0; node < int(placement.node_ends.size()); ++node) {
    const auto [first, end] = panels_on(node, int(ceil_div(oc, kPanelWidth)), placement);
    if (first == end) continue;
    Slab slab{.data = nullptr,
              .format = &format,
              .first_panel = first,
              .panels = end - first,
              .quads = int(ceil_div(ic, kQuadInputs)),
              .oc = int(oc),
              .node = node,
              .has_bias = bias != nullptr,
              .is_rotated = is_rotated,
              .order = order_.empty() ? nullptr : order_.data(),
              .factors = factors_ ? factors_->values.data() : nullptr};
    memory_.emplace_back(slab.bytes() + slab.overhang_bytes(), placement.homes[node],
                         placement.is_touched_later);
    slab.data = memory_.back().data();
    slabs_.push_back(slab);
  }
}

void Matrix::pack(const Plain& rows, const float* scale) {
  for (const Slab& slab : slabs_) {
    for (int panel = 0; panel < slab.panels; ++panel) {
      const int64_t channel = slab.first_channel(panel);
      pack_panel(slab, panel, format().rows_from(rows, channel, ic_), scale + channel);
    }
  }
}

void Matrix::pack_panel(const Slab& slab, int panel, const Plain& rows, const float* scale) {
  if (panel == slab.panels - 1) clear_padding(slab);
  format().pack(format(), rows, slab.channels(panel), ic_, slab.at(panel));
  std::memcpy(scales_of(slab, panel), scale, floats_bytes(slab, panel));
  if (slab.has_bias)
    std::memcpy(biases_of(slab, panel), bias_.data() + slab.first_channel(panel), floats_bytes(slab, panel));
}

void Matrix::divide_scales(const float* divisors) {
  const DefaultFloatMode mode;
  for (const Slab& slab : slabs_) {
    for (int panel = 0; panel < slab.panels; ++panel) {
      auto* const scales = reinterpret_cast<float*>(scales_of(slab, panel));
      for (int i = 0; i < slab.channels(panel); ++i) scales[i] /= divisors[slab.first_channel(panel) + i];
    }
  }
}

void Matrix::unpack(const Plain* rows, float* scale, float* bias) const {
  for (const Slab& slab : slabs_) {
    for (int panel = 0; panel < slab.panels; ++panel) {
      const int64_t row = slab.first_channel(panel);
      if (scale) std::memcpy(scale + row, scales_of(slab, panel), floats_bytes(slab, panel));
      if (bias && slab.has_bias) std::memcpy(bias + row, biases_of(slab, panel), floats_bytes(slab, panel));
      if (!rows) continue;
      format().unpack(format(), slab.at(panel), slab.channels(panel), ic_,
                      format().rows_from(*rows, row, ic_));
    }
  }
}

}  // namespace intelgemm
