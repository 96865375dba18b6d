#include "ops/products.h"

#include <utility>

namespace intelgemm {

Products::Products(std::pmr::memory_resource* memory, const Knobs& knobs, int planes, size_t blocks,
                   size_t products)
    : list_(memory), blocks_(memory), knobs_(knobs), planes_(planes) {
  list_.reserve(products);
  blocks_.reserve(blocks);
}

void Products::take(const Rows& rows) {
  first_taken_block_ = blocks_.size();
  taken_ = rows;
}

// Of the rows that were taken last.
size_t Products::first_block_for(const Encoding& encoding) {
  size_t index = first_taken_block_;
  while (index < blocks_.size() && !(blocks_[index].encoding == encoding)) ++index;
  if (index < blocks_.size()) return index;
  const int count = taken_->count(), height = int(rows_per_block(knobs_, count, planes_));
  for (int first = 0; first < count; first += height) {
    blocks_.push_back(
        {taken_->row_range(first, std::min(height, count - first)), extent_.rows + first, encoding});
  }
  extent_.rows += count;
  extent_.tallest = std::max(extent_.tallest, height * planes_);
  extent_.widest = std::max(extent_.widest, taken_->ic());
  return index;
}

void Products::times(const Slab& slab, const Output& out) {
  if (slab.panels == 0) return;
  const Format& format = *slab.format;
  INTELGEMM_ASSERT(out.columns == slab.oc && slab.quads == ceil_div(taken_->ic(), kQuadInputs));
  extent_.add(format);
  bytes_ += slab.bytes();
  size_t block = first_block_for({format.id, slab.is_rotated, slab.order});
  for (int first = 0, rows; first < taken_->count(); first += rows, ++block) {
    rows = blocks_[block].rows.count();
    const Workload workload{
        0, slab.panels, slab.quads, format.cut_quads, quad_cost(knobs_, format, rows, planes_), slab.node};
    list_.push_back({workload, slab, {out.row_range(first, rows), out.adds}, int(block), 0});
  }
}

void Products::finish() {
  lay_out(list_);
  extent_.blocks = int(blocks_.size());
  int node = -1, panels = 0;
  for (Product& product : list_) {
    if (std::exchange(node, product.node) != product.node) panels = 0;
    product.first_panel = panels;
    panels += product.panels;
    extent_.panels = std::max(extent_.panels, panels);
  }
}

SpanList::SpanList(const Knobs& knobs, const std::vector<int>& node_ends, Span* spans, int room)
    : node_ends_(node_ends), spans_(spans), room_(room) {
  weights_.shares = knobs.threads;
  weights_.stripes = knobs.depth > 0 ? 1 : knobs.panels;
  weights_.streams = std::max({knobs.panels, knobs.fold, 4});
  weights_.spans = spans;
}

void SpanList::add(const Slab& slab) {
  if (slab.panels == 0 || weights_.count == room_) return;
  if (std::exchange(node_, slab.node) != slab.node)
    shares_ = shares_of_node(weights_.shares, node_ends_, node_);
  if (weights_.count == 0) weights_.grain = int(slab.panel_bytes() / kLine);
  spans_[weights_.count++] = {uintptr_t(slab.data), uint32_t(slab.bytes() / kLine), uint16_t(shares_.first),
                              uint16_t(shares_.second)};
}

}  // namespace intelgemm
