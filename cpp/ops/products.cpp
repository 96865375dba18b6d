#include "ops/products.h"

#include "base/assert.h"
#include "base/sizes.h"

namespace intelgemm {

Products::Products(std::pmr::memory_resource* memory, const Knobs& knobs, int planes, size_t blocks,
                   size_t products)
    : list_(memory), blocks_(memory), knobs_(knobs), planes_(planes) {
  list_.reserve(products);
  blocks_.reserve(blocks);
}

// Returns the first block of the taken rows in this encoding. It adds their blocks if there are none yet.
inline size_t Products::first_block_for(const Encoding& encoding) {
  const size_t end = blocks_.size();
  for (size_t block = first_taken_block_; block < end; ++block) {
    if (blocks_[block].encoding == encoding) return block;
  }
  const int count = taken_->count();
  const int block_rows = int(rows_per_block(knobs_, count, planes_));
  for (int first = 0; first < count; first += block_rows) {
    blocks_.push_back({.rows = taken_->row_range(first, std::min(block_rows, count - first)),
                       .first = extent_.rows + first,
                       .encoding = encoding});
  }
  extent_.rows += count;
  extent_.tallest = std::max(extent_.tallest, block_rows * planes_);
  extent_.widest = std::max(extent_.widest, taken_->ic());
  return end;
}

void Products::times(const Slab& slab, const Output& out) {
  if (slab.panels == 0) return;
  const Format& format = *slab.format;
  INTELGEMM_ASSERT(out.columns == slab.oc && slab.quads == ceil_div(taken_->ic(), kQuadInputs));
  extent_.add(format);
  bytes_ += slab.bytes();
  int first_row = 0;
  for (size_t block = first_block_for(Encoding::of(slab)); first_row < taken_->count(); ++block) {
    const int rows = blocks_[block].rows.count();
    const Workload workload{.panels = slab.panels,
                            .quads = slab.quads,
                            .cut_quads = format.cut_quads,
                            .quad_cost = quad_cost(knobs_, format, rows, planes_),
                            .node = slab.node};
    const Output block_out(out.row_range(first_row, rows), out.adds);
    list_.push_back({workload, slab, block_out, int(block)});
    first_row += rows;
  }
}

void Products::finish() {
  lay_out(list_);
  extent_.blocks = int(blocks_.size());
  int node = -1;
  int panels_on_node = 0;
  for (Product& product : list_) {
    if (product.node != node) {
      node = product.node;
      panels_on_node = 0;
    }
    product.first_panel = panels_on_node;
    panels_on_node += product.panels;
    extent_.panels = std::max(extent_.panels, panels_on_node);
  }
}

}  // namespace intelgemm
