// A slab is the consecutive panels of a matrix that lie on one NUMA node. All the addresses of weights
// come from here. A slab is small and is copied, so that a call follows no pointer to find them.
#pragma once

#include "base/assert.h"
#include "formats/format.h"

namespace intelgemm {

struct Slab {
  uint8_t* data;
  const Format* format;
  int first_panel, panels;  // among those of the whole matrix
  int quads;                // in a panel
  int oc;                   // of the whole matrix
  int node;                 // the index of the node within the team
  bool has_bias;
  bool is_rotated;       // each channel's weights were, so the rows must be too
  const int32_t* order;  // unless null, the input that each packed column takes

  int64_t bytes_of(int some_quads) const { return format->bytes_of(some_quads); }
  int64_t panel_bytes() const { return round_up(bytes_of(quads), kLine) + (1 + has_bias) * kLine; }
  int64_t bytes() const { return panels * panel_bytes(); }
  // What a kernel may read after the last panel.
  int64_t overhang_bytes() const {
    return bytes_of(int(round_up(quads, format->read_quads))) - bytes_of(quads);
  }

  // `panel` counts from the slab's first.
  uint8_t* at(int panel, int quad = 0) const {
    INTELGEMM_ASSERT(0 <= panel && panel < panels && 0 <= quad && quad < quads);
    INTELGEMM_ASSERT(quad % format->cut_quads == 0);
    return data + panel * panel_bytes() + bytes_of(quad);
  }
  uint8_t* trailer(int panel) const { return at(panel) + round_up(bytes_of(quads), kLine); }
  int64_t first_channel(int panel) const { return int64_t(first_panel + panel) * kPanelWidth; }
  // Only the matrix's last panel can have fewer than 16.
  int channels(int panel) const {
    return oc - first_channel(panel) < kPanelWidth ? int(oc - first_channel(panel)) : kPanelWidth;
  }
};

}  // namespace intelgemm
