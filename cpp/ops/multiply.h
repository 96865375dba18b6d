// The multiply that all ops with weights are made of: some rows times some matrices, balanced over the
// team as a whole. It is one stage, after another that quantizes the rows if they are many.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/encoding.h"
#include "ops/matrix.h"
#include "ops/products.h"
#include "program/program.h"
#include "program/trace.h"
#include "program/workspace.h"
#include "runtime/lookahead.h"
#include "schedule/knobs.h"
#include "schedule/shares.h"

namespace intelgemm {

// Does a thread's part of a list of products. It holds no list, so each thread may bring its own.
class Multiplier {
 public:
  Multiplier(Program& program, const Knobs& knobs, Rounding rounding);

  // Settles the knobs and reserves the memory. With `has_one_list`, many rows may be quantized for the whole
  // team, by `quantize`. Otherwise lists need only agree on each node.
  void prepare(Program& program, const Extent& extent, bool has_one_list);
  const Knobs& knobs() const { return knobs_; }
  int planes() const { return planes_; }
  bool quantizes_first() const { return sharing_ == Sharing::team; }
  Stage stage_of(const Task& task) const;

  // Does the claimed chunks of the stage that comes before the multiply if it `quantizes_first`.
  void quantize(const Products& products, int seat, Claim& claim) const;
  // As in Task.
  void run(const Products& products, int seat, Claim& claim) const;
  void rehearse(const Products& products, int seat) const;

 private:
  // Who has a copy of the quantized rows.
  enum class Sharing : uint8_t { seat, node, team };
  // Some panels of a product, with their rows and their sums.
  struct Tile {
    const Product& product;
    int panel;
    int width;
    int spacing = 1;
    const Encoded& x;
    int32_t* sums;
    int finished_rows = 0;
  };
  class Blocking;

  // A seat's own memory holds the rows' scales, the encoded rows, two rows of floats, and the sums.
  float* float_rows(int seat) const {
    return reinterpret_cast<float*>(workspace_.private_memory(seat) + floats_offset_);
  }
  int32_t* sums(int seat) const {
    return reinterpret_cast<int32_t*>(workspace_.private_memory(seat) + sums_offset_);
  }
  // AMX works on whole tiles, so it may touch rows past the last.
  int padded_rows() const { return tallest_ + kAmxRows; }
  int64_t partial_sums_bytes() const { return int64_t(tallest_) * sum_words_ * kLine; }  // of a panel
  bool is_eager(int share) const { return share % eager_spacing_ == eager_spacing_ / 2; }

  void settle_knobs(const Extent& extent);
  void reserve_memory(Workspace& workspace, const Extent& extent);

  // These give a block's encoded rows. The last two encode them if nobody has yet.
  Encoded shared_rows(uint8_t* memory, const RowBlock& block) const;
  Encoded node_rows(const Product& product, const RowBlock& block, int seat, Claim& claim) const;
  Encoded seat_rows(const Product& product, const RowBlock& block, Run run, int seat,
                    const Claim& claim) const;

  // These are in multiply_run.cpp.
  void multiply_run(const Product& product, const Run& run, const Encoded& x, int seat) const;
  void stream(const Product& product, const Run& run, const Encoded& x, Dot& dot, int seat) const;
  void finish_step(const Product& product, const Run& run, int panel, const Encoded& x, const Dot& dot) const;
  void multiply_in_blocks(const Product& product, const Run& run, const Encoded& x, Dot& dot, int seat) const;
  void multiply_span(const Blocking& blocking, int step, int span, int64_t offset_after, Tile& tile,
                     Dot& dot) const;
  bool add_partial_sums(const Tile& tile, int quads, int seat) const;
  void finish(Tile& tile, int end_row) const;

  Knobs knobs_;
  int planes_;
  Rounding rounding_;
  Sharing sharing_ = Sharing::seat;
  bool has_one_list_ = true;
  int rows_ = 0;     // as in Extent
  int tallest_ = 0;  // likewise
  int lines_ = 0;    // of the widest row
  int sum_words_ = 1;
  int eager_spacing_ = 1;  // one in this many shares starts on the node's chores at once
  int floats_offset_ = 0;
  int sums_offset_ = 0;
  int64_t encoded_stride_ = 0;
  Trace* trace_;
  const Workspace& workspace_;
  const std::vector<int>& node_ends_;
};

// A multiply whose products the caller lists. From `append_to` on it is only read.
class alignas(kLinePair) Multiply final : public Task {
 public:
  // With room for about this many calls of `take` and `times`.
  Multiply(Program& program, const Knobs& knobs, Rounding rounding, size_t takes, size_t slabs)
      : multiplier_(program, knobs, rounding),
        products_(program.memory(), multiplier_.knobs(), planes_of(rounding), takes, slabs) {}
  static Multiply& start(Program& program, const Knobs& knobs, Rounding rounding, int takes, int slabs) {
    return program.make<Multiply>(program, knobs, rounding, takes, slabs);
  }

  Products& products() { return products_; }
  void append_to(Program& program);

  void run(int seat, Claim& claim) const override { multiplier_.run(products_, seat, claim); }
  void rehearse(int seat) const override { multiplier_.rehearse(products_, seat); }
  const char* name() const override { return "multiply"; }

 private:
  // The task of the stage that quantizes many rows for the whole team.
  struct Quantizer final : Task {
    explicit Quantizer(const Multiply& owner) : multiply(owner) {}
    void run(int seat, Claim& claim) const override {
      multiply.multiplier_.quantize(multiply.products_, seat, claim);
    }
    const char* name() const override { return "quantize"; }
    const Multiply& multiply;
  };

  Multiplier multiplier_;
  Quantizer quantizer_{*this};
  Products products_;
  alignas(kLinePair) Lookahead weights_;  // which workers do not read
};

}  // namespace intelgemm
