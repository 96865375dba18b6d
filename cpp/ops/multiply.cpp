#include "ops/multiply.h"

#include "ops/partial_sums.h"
#include "runtime/float_mode.h"

namespace intelgemm {

Multiply::Multiply(Program& program, const Knobs& knobs, Rounding rounding)
    : knobs_(knobs),
      planes_(planes_of(rounding)),
      rounding_(rounding),
      trace_(program.trace()),
      workspace_(program.workspace()),
      node_ends_(program.team().node_ends),
      products_(program.memory()),
      blocks_(program.memory()) {}

Multiply& Multiply::start(Program& program, const Knobs& knobs, Rounding rounding, size_t takes,
                          size_t slabs) {
  Multiply& multiply = program.make<Multiply>(program, knobs, rounding);
  multiply.products_.reserve(slabs);
  multiply.blocks_.reserve(takes);
  return multiply;
}

void Multiply::take(const Rows& rows) {
  first_taken_block_ = blocks_.size();
  taken_ = rows;
}

// Of the rows that were taken last.
size_t Multiply::first_block_for(const Encoding& encoding) {
  size_t index = first_taken_block_;
  while (index < blocks_.size() && !(blocks_[index].encoding == encoding)) ++index;
  if (index < blocks_.size()) return index;
  const int count = taken_->count(), height = int(rows_per_block(knobs_, count, planes_));
  for (int first = 0; first < count; first += height)
    blocks_.push_back({taken_->row_range(first, std::min(height, count - first)), rows_ + first, encoding});
  rows_ += count;
  tallest_ = std::max(tallest_, height * planes_);
  widest_ = std::max(widest_, taken_->ic());
  return index;
}

void Multiply::times(const Slab& slab, const Output& out) {
  const Format& format = *slab.format;
  INTELGEMM_ASSERT(out.columns == slab.oc && slab.quads == ceil_div(taken_->ic(), kQuadInputs));
  sum_words_ = std::max(sum_words_, format.sum_words);
  size_t block = first_block_for({format.id, slab.is_rotated, slab.order});
  for (int first = 0, rows; first < taken_->count(); first += rows, ++block) {
    rows = blocks_[block].rows.count();
    const Workload workload{
        0, slab.panels, slab.quads, format.cut_quads, quad_cost(knobs_, format, rows, planes_), slab.node};
    products_.push_back({workload, slab, {out.row_range(first, rows), out.adds}, int(block), panels_});
    panels_ += slab.panels;
  }
}

void Multiply::seal(Program& program) {
  if (tallest_ > knobs_.kernels->limits.streamed_rows || knobs_.depth > 0) knobs_.keep_to_four_streams();
  if (tallest_ > kMaxDecodeRows) {
    // With many panels or blocks for each thread, neither splitting nor sharing has anything to gain.
    knobs_.split_ic = knobs_.split_ic && tallest_ <= kMaxSplitRows && panels_ < 256 * knobs_.threads;
    knobs_.share_rows = blocks_.size() < 4 * size_t(knobs_.threads);
  }
  for (const RowBlock& block : blocks_)
    encoded_stride_ =
        std::max(encoded_stride_, encoded_stride(*knobs_.kernels, widest_, block.encoding.format, rounding_));
  lay_out(products_);
  list_weights(program);
  first_label_ = program.new_labels(blocks_.size());
  reserve(program.workspace());
}

void Multiply::append_to(Program& program) {
  if (first_label_ == 0) seal(program);
  const Lines own(this, &quantizer_ + 1), blocks(blocks_);
  Stage stage{this, knobs_.threads, knobs_.chunks, {own, Lines(products_), blocks}};
  stage.products =
      (products_.back().start + products_.back().cost()) * kPanelWidth * kQuadInputs / kCostOfARow;
  if (knobs_.share_rows) {
    const int shares = quantizing_shares();
    program.append({&quantizer_, shares, rows_ >= 8 * shares ? 4 : 1, {own, blocks}});
  } else {
    stage.input = blocks_[0].rows.first_lines();
  }
  program.append(stage, &weights_);
}

void Multiply::reserve(Workspace& workspace) {
  const int64_t rows = tallest_ + kAmxRows;
  floats_offset_ = knobs_.share_rows ? 0 : int(own_scales_bytes() + rows * encoded_stride_);
  sums_offset_ = floats_offset_ + int(2 * round_up(widest_, kLineFloats) * int64_t(sizeof(float)));
  const int panels = knobs_.depth > 0 ? knobs_.span_panels() : kMaxStreams;
  workspace.reserve_own(sums_offset_ + rows * panels * sum_words_ * kLine);
  if (knobs_.split_ic)
    workspace.reserve_partial_sums(panels_ * int64_t(sizeof(PartialSums::Progress)),
                                   panels_ * partial_sums_bytes());
  if (knobs_.share_rows)
    workspace.reserve_shared(shared_scales_bytes() + (rows_ * planes_ + kAmxRows) * encoded_stride_);
}

void Multiply::list_weights(Program& program) {
  weights_.shares = knobs_.threads;
  weights_.stripes = knobs_.depth > 0 ? 1 : knobs_.panels;
  weights_.streams = std::max({knobs_.panels, knobs_.fold, 4});
  weights_.grain = int(products_[0].slab.panel_bytes() / kLine);
  weights_.count = products_.size() <= Lookahead::kMaxSpans ? int(products_.size()) : 0;
  Span* const spans =
      std::pmr::polymorphic_allocator<Span>(program.memory()).allocate(size_t(weights_.count));
  weights_.spans = spans;
  Range shares;
  for (int i = 0, node = -1; i < weights_.count; ++i) {
    const Slab& slab = products_[size_t(i)].slab;
    if (std::exchange(node, slab.node) != slab.node)
      shares = shares_of_node(knobs_.threads, node_ends_, node);
    spans[i] = {uintptr_t(slab.data), uint32_t(slab.bytes() / kLine), uint16_t(shares.first),
                uint16_t(shares.second)};
  }
}

// The shared memory holds all the rows' scales, and then the encoded rows.
Encoded Multiply::shared_rows(const RowBlock& block) const {
  uint8_t* const memory = workspace_.shared();
  return {memory + shared_scales_bytes() + block.first * planes_ * encoded_stride_,
          encoded_stride_,
          int(ceil_div(widest_, kLine)),
          reinterpret_cast<RowScale*>(memory) + block.first,
          true,
          block.encoding};
}

void Multiply::Quantizer::run(int seat, Claim& claim) const {
  const DefaultFloatMode mode;
  const int shares = multiply.quantizing_shares(), begin = multiply.rows_ * claim.share() / shares;
  const int length = multiply.rows_ * (claim.share() + 1) / shares - begin;
  const Trace::Scope traced(multiply.trace_, seat, Activity::quantize);
  Warmup none;
  do {
    const int first = begin + int(chunk_start(length, claim.chunk(), claim.chunks()));
    const int last = begin + int(chunk_start(length, claim.chunk() + 1, claim.chunks()));
    for (const RowBlock& block : multiply.blocks_) {
      const int end = std::min(last - block.first, block.rows.count());
      for (int row = std::max(first - block.first, 0); row < end; ++row) {
        encode_row(*multiply.knobs_.kernels, block.rows, row, multiply.rounding_, multiply.float_rows(seat),
                   multiply.shared_rows(block), none);
      }
    }
  } while (claim.next());
}

void Multiply::run(int seat, Claim& claim) const {
  const DefaultFloatMode mode;
  const Share share(products_, knobs_, node_ends_, claim.share());
  ThreadState saved;
  knobs_.kernels->enter(tallest_, saved);
  do {
    share.for_each_run_in(claim.chunk(), claim.chunks(), claim.is_callers(),
                          [&](const Run& run) { multiply_run(run, seat); });
  } while (claim.next());
  knobs_.kernels->leave(saved);
}

// Unless the team shares them, the thread quantizes the run's rows now, while the run's first weights arrive.
Encoded Multiply::rows_for(const Run& run, int seat) const {
  const Product& product = products_[size_t(run.workload)];
  const RowBlock& block = blocks_[size_t(product.block)];
  if (knobs_.share_rows) return shared_rows(block);
  uint8_t* const own = workspace_.own(seat);
  const Encoded x{own + own_scales_bytes(),         encoded_stride_, int(ceil_div(widest_, kLine)),
                  reinterpret_cast<RowScale*>(own), false,           block.encoding};
  const uint64_t label = first_label_ + uint64_t(product.block);
  if (std::exchange(workspace_.label(seat), label) == label) return x;
  const Trace::Scope traced(trace_, seat, Activity::quantize);

  const Slab& slab = product.slab;
  const int64_t lines = slab.bytes_of(run.quad_end - run.quad_begin) / kLine;
  Warmup warmup{uintptr_t(slab.at(run.panel, run.quad_begin)), run.spacing * slab.panel_bytes(), run.width,
                lines * (run.advance == 1 ? run.steps : 1)};
  if (run.width == 1 && knobs_.fold > 1) {
    warmup.streams = fold_for(knobs_, run);
    warmup.lines_left = lines / warmup.streams;
    warmup.stream_step = warmup.lines_left * kLine;
  }
  if (knobs_.threads > 1) block.rows.prefetch_computed();
  for (int row = 0; row < block.rows.count(); ++row)
    encode_row(*knobs_.kernels, block.rows, row, rounding_, float_rows(seat), x, warmup);
  return x;
}

}  // namespace intelgemm
