// The multiply that all ops with weights are made of: some rows times some matrices, balanced over the
// team as a whole. It is one stage, after another that quantizes the rows if the team shares them.
#pragma once

#include <optional>

#include "ops/matrix.h"
#include "ops/rows.h"
#include "program/program.h"
#include "schedule/shares.h"

namespace intelgemm {

// Where results go. With `adds` they are added to what is there, which must be from Program::floats.
struct Output : View {
  Output(const View& view = {}, bool adding = false) : View(view), adds(adding) {}
  bool adds;
};

// The caller builds it, and from `append_to` on it is only read.
class alignas(kLinePair) Multiply final : public Task {
 public:
  Multiply(Program& program, const Knobs& knobs, Rounding rounding);
  // One that lives in the program, with room for about this many calls of `take` and `times`.
  static Multiply& start(Program& program, const Knobs& knobs, Rounding rounding, size_t takes, size_t slabs);

  // The following calls of `times` use these rows.
  void take(const Rows& rows);
  // `out` is for the whole matrix, of which the slab fills its own channels.
  void times(const Slab& slab, const Output& out);
  // Fixes the work, after which `weights` may be loaded ahead. `append_to` does it too, if need be.
  void seal(Program& program);
  const Lookahead& weights() const { return weights_; }
  void append_to(Program& program);

  void run(int seat, Claim& claim) const override;

 private:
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
    int first_panel;  // among all the multiply's panels
  };
  // Some panels of a product, with their rows and their sums.
  struct Tile {
    const Product& product;
    int panel, width, spacing;
    const Encoded& x;
    int32_t* sums;
    int finished_rows = 0;
  };
  struct Quantizer final : Task {
    explicit Quantizer(const Multiply& owner) : multiply(owner) {}
    void run(int seat, Claim& claim) const override;
    const Multiply& multiply;
  };

  size_t first_block_for(const Encoding& encoding);
  void reserve(Workspace& workspace);
  void list_weights(Program& program);
  // A seat's own memory holds the rows' scales, the encoded rows, two rows of floats, and the sums.
  int64_t own_scales_bytes() const { return round_up(tallest_ * int64_t(sizeof(RowScale)), kLine); }
  float* float_rows(int seat) const {
    return reinterpret_cast<float*>(workspace_.own(seat) + floats_offset_);
  }
  int32_t* sums(int seat) const { return reinterpret_cast<int32_t*>(workspace_.own(seat) + sums_offset_); }
  int quantizing_shares() const { return std::min(knobs_.threads, rows_); }
  int64_t shared_scales_bytes() const { return round_up(rows_ * int64_t(sizeof(RowScale)), kLine); }
  int64_t partial_sums_bytes() const { return int64_t(tallest_) * sum_words_ * kLine; }  // of a panel
  Encoded shared_rows(const RowBlock& block) const;
  Encoded rows_for(const Run& run, int seat) const;

  // These are in multiply_run.cpp.
  void multiply_run(const Run& run, int seat) const;
  void stream(const Run& run, const Encoded& x, Dot& dot, int seat) const;
  void multiply_in_blocks(const Run& run, const Encoded& x, Dot& dot, int seat) const;
  bool add_partial_sums(const Tile& tile, int quads, int seat) const;
  void finish(Tile& tile, int end_row) const;

  // What workers read comes first, on as few lines as it fits.
  Knobs knobs_;
  int planes_;
  Rounding rounding_;
  int rows_ = 0;
  int tallest_ = 0;  // the most rows in a block, counting each plane
  int widest_ = 0;   // the largest ic
  int sum_words_ = 1;
  int floats_offset_ = 0, sums_offset_ = 0;
  int64_t encoded_stride_ = 0;
  uint64_t first_label_ = 0;  // of the blocks, in a seat's memory
  Trace* trace_;
  const Workspace& workspace_;
  const std::vector<int>& node_ends_;
  std::pmr::vector<Product> products_;
  std::pmr::vector<RowBlock> blocks_;
  Quantizer quantizer_{*this};

  alignas(kLinePair) size_t first_taken_block_ = 0;
  std::optional<Rows> taken_;
  int panels_ = 0;
  Lookahead weights_;
};

}  // namespace intelgemm
