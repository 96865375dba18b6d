// What a multiply has to do: blocks of rows, and the slabs that each block is multiplied by.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory_resource>
#include <optional>
#include <vector>

#include "base/view.h"
#include "formats/format.h"
#include "ops/encoding.h"
#include "ops/rows.h"
#include "schedule/knobs.h"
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
  int first_panel = 0;  // among all the multiply's panels on its node
};

// The sizes from which a multiply's memory follows. Upper bounds will do.
struct Extent {
  int rows = 0;
  int blocks = 0;
  int panels = 0;   // on one node, counted once for each block
  int tallest = 0;  // the most rows in a block, counting each plane
  int widest = 0;   // the largest ic
  int sum_words = 1;
  uint32_t arithmetics = 0;  // a bit for each

  void add(const Format& format) {
    sum_words = std::max(sum_words, format.sum_words);
    arithmetics |= 1u << int(format.arithmetic);
  }
};

class Products {
 public:
  // It starts with room for so many blocks and products.
  Products(std::pmr::memory_resource* memory, const Knobs& knobs, int planes, size_t blocks, size_t products);

  // The following calls of `times` use these rows.
  void take(const Rows& rows) {
    first_taken_block_ = blocks_.size();
    taken_ = rows;
  }
  // Adds the products of those rows and a slab, which may have no panels. `out` is for the whole matrix, of
  // which the slab fills its own channels.
  void times(const Slab& slab, const Output& out);
  // Ends the list, and sorts it by node.
  void finish();

  const std::pmr::vector<Product>& list() const { return list_; }
  const std::pmr::vector<RowBlock>& blocks() const { return blocks_; }
  int64_t bytes() const { return bytes_; }  // of the slabs
  const Extent& extent() const { return extent_; }

 private:
  size_t first_block_for(const Encoding& encoding);

  std::pmr::vector<Product> list_;
  std::pmr::vector<RowBlock> blocks_;
  const Knobs& knobs_;
  const int planes_;
  Extent extent_;
  int64_t bytes_ = 0;
  size_t first_taken_block_ = 0;
  std::optional<Rows> taken_;
};

}  // namespace intelgemm
