// What a multiply has to do: blocks of rows, and the slabs that each block is multiplied by.
#pragma once

#include <memory_resource>
#include <optional>

#include "formats/format.h"
#include "ops/rows.h"
#include "runtime/lookahead.h"
#include "schedule/shares.h"

namespace intelgemm {

// Where results go. With `adds` they are added to what is there, which must be from Program::floats.
struct Output : View {
  Output(const View& view = {}, bool adding = false) : View(view), adds(adding) {}
  bool adds;
};

// Rows that pass over the weights together.
struct RowBlock {
  Rows rows;
  int first;  // among all the multiply's rows
  Encoding encoding;
};

// A block of rows times a slab.
struct Product : Workload {
  Slab slab;
  Output out;
  int block;
  int first_panel;  // among all the multiply's panels on its node
};

// The sizes from which a multiply's memory follows. Upper bounds will do.
struct Extent {
  int rows = 0, blocks = 0;
  int panels = 0;   // on one node, counted once for each block
  int tallest = 0;  // the most rows in a block, counting each plane
  int widest = 0;   // the largest ic
  int sum_words = 1;
  uint32_t formats = 0;  // a bit for each

  void add(const Format& format) {
    sum_words = std::max(sum_words, format.sum_words);
    formats |= 1u << format.id;
  }
};

class Products {
 public:
  // It starts with room for so many blocks and products.
  Products(std::pmr::memory_resource* memory, const Knobs& knobs, int planes, size_t blocks, size_t products)
      : list_(memory), blocks_(memory), knobs_(knobs), planes_(planes) {
    list_.reserve(products);
    blocks_.reserve(blocks);
  }

  // The following calls of `times` use these rows.
  void take(const Rows& rows) {
    first_taken_block_ = blocks_.size();
    taken_ = rows;
  }

  // `out` is for the whole matrix, of which the slab fills its own channels. A slab may have no panels.
  void times(const Slab& slab, const Output& out) {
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

  // Ends the list, and sorts it by node.
  void finish() {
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

  const std::pmr::vector<Product>& list() const { return list_; }
  const std::pmr::vector<RowBlock>& blocks() const { return blocks_; }
  int64_t bytes() const { return bytes_; }  // of the slabs
  const Extent& extent() const { return extent_; }

 private:
  // Of the rows that were taken last.
  size_t first_block_for(const Encoding& encoding) {
    size_t index = first_taken_block_;
    while (index < blocks_.size() && !(blocks_[index].encoding == encoding)) ++index;
    if (index < blocks_.size()) return index;
    const int count = taken_->count(), height = int(rows_per_block(knobs_, count, planes_));
    for (int at = 0; at < count; at += height) {
      blocks_.push_back({taken_->row_range(at, std::min(height, count - at)), extent_.rows + at, encoding});
    }
    extent_.rows += count;
    extent_.tallest = std::max(extent_.tallest, height * planes_);
    extent_.widest = std::max(extent_.widest, taken_->ic());
    return index;
  }

  std::pmr::vector<Product> list_;
  std::pmr::vector<RowBlock> blocks_;
  const Knobs& knobs_;
  const int planes_;
  Extent extent_;
  int64_t bytes_ = 0;
  size_t first_taken_block_ = 0;
  std::optional<Rows> taken_;
};

// Lists slabs for look-ahead, as a multiply with these knobs will read them. They must come node by node.
class SpanList {
 public:
  // Slabs past `room` are left out.
  SpanList(const Knobs& knobs, const std::vector<int>& node_ends, Span* spans, int room)
      : node_ends_(node_ends), spans_(spans), room_(room) {
    weights_.shares = knobs.threads;
    weights_.stripes = knobs.depth > 0 ? 1 : knobs.panels;
    weights_.streams = std::max({knobs.panels, knobs.fold, 4});
    weights_.spans = spans;
  }

  void add(const Slab& slab) {
    if (slab.panels == 0 || weights_.count == room_) return;
    if (node_ != slab.node) shares_ = shares_of_node(weights_.shares, node_ends_, node_ = slab.node);
    if (weights_.count == 0) weights_.grain = int(slab.panel_bytes() / kLine);
    spans_[weights_.count++] = {uintptr_t(slab.data), uint32_t(slab.bytes() / kLine), uint16_t(shares_.first),
                                uint16_t(shares_.second)};
  }

  const Lookahead& weights() const { return weights_; }

 private:
  const std::vector<int>& node_ends_;
  Span* const spans_;
  const int room_;
  int node_ = -1;
  Range shares_;
  Lookahead weights_;
};

}  // namespace intelgemm
