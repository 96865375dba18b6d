#include "ops/matrix.h"

#include <cstring>
#include <stdexcept>

#include "ops/partition.h"

namespace intelgemm {
namespace {

constexpr uint32_t kBias = 0x80808080;  // w + 128 for a quad
constexpr int kQuadsAtOnce = 64;        // whose lines stay in L1 while each channel visits them

// Calls visit(channel, first input, the quad's place, its length) for each quad of a panel.
template <class Visit>
void for_each_quad(uint8_t* panel, int channels, int64_t ic, Visit&& visit) {
  const int64_t whole = ic / kQuad;
  for (int64_t block = 0; block <= whole; block += kQuadsAtOnce) {
    for (int channel = 0; channel < channels; ++channel) {
      uint8_t* column = panel + channel * kQuad;
      const int64_t end = std::min(whole, block + kQuadsAtOnce);
      for (int64_t quad = block; quad < end; ++quad)
        visit(channel, quad * kQuad, column + quad * kLine, size_t(kQuad));
      if (whole < block + kQuadsAtOnce && ic % kQuad != 0) {
        visit(channel, whole * kQuad, column + whole * kLine, size_t(ic % kQuad));
      }
    }
  }
}

// Calls visit(panel, its trailer, its first channel, its channels).
template <class Visit>
void for_each_panel(const Slab& slab, Visit&& visit) {
  for (int index = 0; index < slab.panels; ++index) {
    uint8_t* panel = slab.weights + index * slab.panel_bytes();
    const int64_t first = int64_t(slab.first_panel + index) * kPanelWidth;
    visit(panel, panel + int64_t(slab.quads) * kLine, first,
          int(std::min<int64_t>(kPanelWidth, slab.oc - first)));
  }
}

}  // namespace

Matrix::Matrix(const int8_t* weights, const float* scale, const float* bias, int64_t oc, int64_t ic,
               const std::vector<int>& group_ends, const std::vector<Home>& homes)
    : ic_(ic) {
  if (ic < 1 || ic > kMaxIc || oc < 1 || oc > kMaxOc) throw std::invalid_argument("matrix size out of range");
  for (size_t group = 0; group < group_ends.size(); ++group) {
    const auto [first, last] = panels_of_group(int(ceil_div(oc, kPanelWidth)), group_ends, group);
    if (first == last) continue;
    Slab slab{nullptr, first, last - first, int(ceil_div(ic, kQuad)), int(group), int(oc), bias != nullptr};
    const int64_t last_tile_overhang = (round_up(slab.quads, kTileQuads) - slab.quads) * kLine;
    const size_t bytes = size_t(slab.panels * slab.panel_bytes());
    slab.weights = memory_.emplace_back(bytes + size_t(last_tile_overhang), homes[group]).data();
    std::memset(slab.weights + bytes, 0, size_t(last_tile_overhang));
    slabs_.push_back(slab);

    for_each_panel(slab, [&](uint8_t* panel, uint8_t* trailer, int64_t row, int channels) {
      if (channels < kPanelWidth) std::memset(panel, 0, size_t(slab.panel_bytes()));
      for_each_quad(panel, channels, ic,
                    [from = weights + row * ic, ic](int channel, int64_t at, uint8_t* to, size_t length) {
                      uint32_t quad = 0;
                      std::memcpy(&quad, from + channel * ic + at, length);
                      quad ^= kBias;
                      std::memcpy(to, &quad, kQuad);
                    });
      std::memcpy(trailer, scale + row, size_t(channels) * sizeof(float));
      if (bias) std::memcpy(trailer + kLine, bias + row, size_t(channels) * sizeof(float));
    });
  }
}

void Matrix::unpack(int8_t* weights, float* scale, float* bias) const {
  for (const Slab& slab : slabs_) {
    for_each_panel(slab, [&](uint8_t* panel, uint8_t* trailer, int64_t row, int channels) {
      if (scale) std::memcpy(scale + row, trailer, size_t(channels) * sizeof(float));
      if (bias && slab.has_bias) std::memcpy(bias + row, trailer + kLine, size_t(channels) * sizeof(float));
      if (!weights) return;
      for_each_quad(
          panel, channels, ic_,
          [to = weights + row * ic_, ic = ic_](int channel, int64_t at, uint8_t* from, size_t length) {
            uint32_t quad;
            std::memcpy(&quad, from, kQuad);
            quad ^= kBias;
            std::memcpy(to + channel * ic + at, &quad, length);
          });
    });
  }
}

}  // namespace intelgemm
