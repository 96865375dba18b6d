// Lists slabs for look-ahead, as a multiply with some knobs will read them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "formats/format.h"
#include "runtime/lookahead.h"
#include "schedule/knobs.h"
#include "schedule/nodes.h"

namespace intelgemm {

class SpanList {
 public:
  // It writes to `spans`. Slabs past `room` are left out.
  SpanList(const Knobs& knobs, const std::vector<int>& node_ends, Span* spans, int room)
      : node_ends_(node_ends), spans_(spans), room_(room) {
    weights_.shares = knobs.threads;
    weights_.stripes = knobs.depth > 0 ? 1 : knobs.panels;
    weights_.streams = std::max({knobs.panels, knobs.fold, 4});
    weights_.spans = spans;
  }

  // Slabs must come node by node.
  void add(const Slab& slab) {
    if (slab.panels == 0 || weights_.count == room_) return;
    if (node_ != slab.node) {
      node_ = slab.node;
      shares_ = shares_of_node(weights_.shares, node_ends_, node_);
    }
    if (weights_.count == 0) weights_.grain = int(slab.panel_bytes() / kLine);
    spans_[weights_.count] = {.address = uintptr_t(slab.data),
                              .lines = uint32_t(slab.bytes() / kLine),
                              .first_share = uint16_t(shares_.first),
                              .end_share = uint16_t(shares_.second)};
    ++weights_.count;
  }

  const Lookahead& weights() const { return weights_; }

 private:
  const std::vector<int>& node_ends_;
  Span* const spans_;
  const int room_;
  int node_ = -1;  // of the last slab
  Range shares_;   // that read that node
  Lookahead weights_;
};

}  // namespace intelgemm
