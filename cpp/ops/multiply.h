// The multiply that all ops with weights are made of: some rows times some matrices, balanced over the
// team as a whole. It is one stage, after another that quantizes the rows if the team shares them.
#pragma once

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
  Multiply(Program& program, const Knobs& knobs, int planes);
  // One that lives in the program, with room for about this many calls of `take` and `times`.
  static Multiply& start(Program& program, const Knobs& knobs, int planes, size_t takes, size_t slabs);

  // The following calls of `times` use these rows.
  void take(const Rows& rows);
  // `out` is for the whole matrix, of which the slab fills its own channels.
  void times(const Slab& slab, const Output& out);
  void append_to(Program& program);

  void run(int seat, Claim& claim) const override;

 private:
  // Rows that pass over the weights together.
  struct RowBlock {
    Rows rows;
    int first;  // among all the multiply's rows
  };
  // A block of rows times a slab.
  struct Product : Workload {
    Slab slab;
    Output out;
    int block;
    int first_panel;  // among all the multiply's panels
  };
  struct Scratch;
  struct Quantizer final : Task {
    explicit Quantizer(const Multiply& owner) : multiply(owner) {}
    void run(int seat, Claim& claim) const override;
    const Multiply& multiply;
  };

  void reserve(Workspace& workspace) const;
  void list_weights();
  Scratch& scratch(int seat) const;
  float* float_row(int seat) const;
  int quantizing_shares() const { return std::min(knobs_.threads, rows_); }
  int64_t shared_scales_bytes() const { return round_up(rows_ * int64_t(sizeof(RowScale)), kLine); }
  Encoded shared_rows(const RowBlock& block) const;
  Encoded rows_for(const Run& run, int seat) const;
  void multiply_run(const Run& run, int seat) const;
  void prefetch_outputs(const Product& product, const Run& run, int panel) const;
  void finish_step(const Product& product, Run run, int panel, const Encoded& x, const Dot& dot) const;
  void finish_bundle(const Product& product, const Run& run, int panel, const Encoded& x,
                     int32_t* sums) const;

  // What workers read comes first, on as few lines as it fits.
  Knobs knobs_;
  int planes_;
  int rows_ = 0;
  int tallest_ = 0;  // the most rows in a block, counting each plane
  int widest_ = 0;   // the largest ic
  int64_t encoded_stride_ = 0;
  uint64_t first_label_ = 0;  // of the blocks, in a seat's memory
  Trace* trace_;
  const Workspace& workspace_;
  const std::vector<int>& node_ends_;
  std::pmr::vector<Product> products_;
  std::pmr::vector<RowBlock> blocks_;
  Quantizer quantizer_{*this};

  alignas(kLinePair) size_t first_taken_block_ = 0;
  int panels_ = 0;
  Lookahead weights_;
};

}  // namespace intelgemm
