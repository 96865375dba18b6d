// Many rows do not unpack the weights for themselves. A block is *expanded* once, into bytes that stay in L1.
#pragma once

#include "kernels/steps.h"

namespace intelgemm {
namespace {

constexpr int kExpandedBytes = 32 << 10;

// Calls visit(block) for each part of a Dot that has at most a bundle of panels, and `most_quads` quads. That
// must be a multiple of the format's `cut_quads`. Only the last block may report complete rows.
template <class Visit>
IG_INLINE void for_each_block(const Dot& whole, int most_quads, Visit&& visit) {
  const Format& format = *whole.format;
  for (int panel = 0; panel < whole.panels; panel += kBundlePanels) {
    for (int quad = 0; quad < whole.quads; quad += most_quads) {
      const int64_t units = quad / kUnitQuads;
      const int64_t skipped =
          units * format.unit_bytes + (units >> format.header_shift) * format.header_bytes;
      Dot block = whole;
      block.weights += panel * whole.panel_step + skipped;
      block.x += quad * kQuadInputs;
      block.first_quad += quad;
      block.sums = sums_of(whole, panel, format.sum_words);
      block.panels = smaller(kBundlePanels, whole.panels - panel);
      block.quads = smaller(most_quads, whole.quads - quad);
      block.fold = 1;
      block.accumulate = whole.accumulate || quad > 0;
      const bool is_last = panel + block.panels == whole.panels && quad + block.quads == whole.quads;
      if (!is_last) block.rows_done = nullptr;
      visit(block);
    }
  }
}

// The multiply of a block's expanded bytes, which prefetches what the block itself would.
IG_INLINE Dot on_expanded(const Dot& block, const uint8_t* bytes, int64_t panel_bytes) {
  Dot d = block;
  d.weights = bytes;
  d.panel_step = panel_bytes;
  d.ahead = int64_t(uintptr_t(block.weights) - uintptr_t(bytes)) + block.ahead;
  d.ahead_step = block.panel_step;
  d.ahead_quad_bytes = block.format->unit_bytes / kUnitQuads;
  return d;
}

}  // namespace
}  // namespace intelgemm
