#include "ops/multiply.h"

namespace intelgemm {

Multiplier::Multiplier(Program& program, const Knobs& knobs, Rounding rounding)
    : knobs_(knobs),
      planes_(planes_of(rounding)),
      rounding_(rounding),
      trace_(program.trace()),
      workspace_(program.workspace()),
      node_ends_(program.team().node_ends) {}

void Multiplier::prepare(Program& program, const Extent& extent, bool has_one_list) {
  const int nodes = int(node_ends_.size()), threads = knobs_.threads, widest = extent.widest;
  has_one_list_ = has_one_list;
  rows_ = extent.rows;
  tallest_ = extent.tallest;
  lines_ = int(ceil_div(extent.widest, kLine));
  sum_words_ = extent.sum_words;
  if (tallest_ > knobs_.kernels->limits.streamed_rows || knobs_.depth > 0) knobs_.keep_to_four_streams();
  const bool is_tall = tallest_ > kMaxDecodeRows;
  if (is_tall) {
    // With many panels or blocks for each thread, neither splitting nor sharing has anything to gain.
    knobs_.split_ic = knobs_.split_ic && tallest_ <= kMaxSplitRows && extent.panels < 256 * threads / nodes;
    knobs_.share_rows = extent.blocks < 4 * threads;
  }
  if (knobs_.share_rows) {
    sharing_ = is_tall && has_one_list && nodes == 1 ? Sharing::team : Sharing::node;
    eager_spacing_ = std::max(threads / nodes / (2 * std::max(rows_, 1)), 1);
  }
  for (uint32_t formats = extent.formats; formats != 0; formats &= formats - 1) {
    const auto id = FormatId(__builtin_ctz(formats));
    encoded_stride_ = std::max(encoded_stride_, encoded_stride(*knobs_.kernels, widest, id, rounding_));
  }

  Workspace& workspace = program.workspace();
  const int64_t rows = tallest_ + kAmxRows;
  floats_offset_ = knobs_.share_rows ? 0 : int(scales_bytes(tallest_) + rows * encoded_stride_);
  sums_offset_ = floats_offset_ + int(2 * round_up(extent.widest, kLineFloats) * kFloatBytes);
  const int panels = knobs_.depth > 0 ? knobs_.span_panels() : kMaxStreams;
  workspace.reserve_own(sums_offset_ + rows * panels * sum_words_ * kLine);
  if (knobs_.split_ic) {
    workspace.sum_counters.reserve(extent.panels * int64_t(sizeof(PartialSums)));
    workspace.partial_sums.reserve(extent.panels * partial_sums_bytes());
  }
  const int64_t shared_bytes = scales_bytes(rows_) + (rows_ * planes_ + kAmxRows) * encoded_stride_;
  if (sharing_ == Sharing::team) workspace.reserve_shared(shared_bytes);
  if (sharing_ == Sharing::node) {
    workspace.node_rows.reserve(shared_bytes);
    workspace.chores.reserve(extent.blocks * int64_t(sizeof(Chores)));
  }
}

Stage Multiplier::stage_of(const Task& task) const {
  Stage stage{&task, knobs_.threads, knobs_.chunks};
  stage.waits = sharing_ == Sharing::node;
  return stage;
}

// The memory holds all the rows' scales, and then the encoded rows.
Encoded Multiplier::shared_rows(uint8_t* memory, const RowBlock& block) const {
  auto* const scales = reinterpret_cast<RowScale*>(memory);
  uint8_t* const x = memory + scales_bytes(rows_) + block.first * planes_ * encoded_stride_;
  return {x, encoded_stride_, lines_, scales + block.first, true, block.encoding};
}

void Multiplier::quantize(const Products& products, int seat, Claim& claim) const {
  const DefaultFloatMode mode;
  const int shares = std::min(knobs_.threads, rows_), begin = rows_ * claim.share() / shares;
  const int length = rows_ * (claim.share() + 1) / shares - begin;
  const Trace::Scope traced(trace_, seat, Activity::quantize);
  Warmup none;
  do {
    const int first = begin + int(chunk_start(length, claim.chunk(), claim.chunks()));
    const int last = begin + int(chunk_start(length, claim.chunk() + 1, claim.chunks()));
    for (const RowBlock& block : products.blocks()) {
      const int end = std::min(last - block.first, block.rows.count());
      for (int row = std::max(first - block.first, 0); row < end; ++row) {
        encode_row(*knobs_.kernels, block.rows, row, rounding_, float_rows(seat),
                   shared_rows(workspace_.shared(), block), none);
      }
    }
  } while (claim.next());
}

void Multiplier::run(const Products& products, int seat, Claim& claim) const {
  const DefaultFloatMode mode;
  const Share share(products.list(), knobs_, node_ends_, claim.share());
  ThreadState saved;
  knobs_.kernels->enter(std::max(tallest_, 1), saved);
  do {
    share.for_each_run_in(claim.chunk(), claim.chunks(), claim.is_callers(), [&](const Run& run) {
      const Product& product = products.list()[run.workload];
      const RowBlock& block = products.blocks()[product.block];
      const Encoded x = sharing_ == Sharing::seat   ? own_rows(product, block, run, seat, claim)
                        : sharing_ == Sharing::node ? node_rows(product, block, seat, claim)
                                                    : shared_rows(workspace_.shared(), block);
      multiply_run(product, run, x, seat);
    });
  } while (claim.next());
  knobs_.kernels->leave(saved);
}

void Multiplier::rehearse(const Products& products, int seat) const {
  const int seats = node_ends_.back(), share = first_share_from(seat, seats, knobs_.threads);
  if (!owns_a_share(seat, seats, knobs_.threads)) return;
  Lines(this, this + 1).fetch();
  Lines(&workspace_, &workspace_ + 1).fetch();
  Share(products.list(), knobs_, node_ends_, share).for_each_run([&](const Run& run) {
    const Product& product = products.list()[run.workload];
    const RowBlock& block = products.blocks()[product.block];
    Lines(&product, &product + 1).fetch();
    Lines(&block, &block + 1).fetch();
    if (sharing_ == Sharing::seat || is_eager(share)) block.rows.prefetch_factors();
  });
}

Encoded Multiplier::node_rows(const Product& product, const RowBlock& block, int seat, Claim& claim) const {
  const Encoded x = shared_rows(workspace_.node_rows.of(product.node), block);
  Chores& chores = workspace_.chores.of<Chores>(product.node)[product.block];
  chores.complete(claim, block.rows.count(), is_eager(claim.share()), [&](int row) {
    const Trace::Scope traced(trace_, seat, Activity::quantize);
    Warmup none;
    block.rows.row_range(row, 1).prefetch_computed();
    encode_row(*knobs_.kernels, block.rows, row, rounding_, float_rows(seat), x, none);
  });
  return x;
}

// The thread quantizes the rows while the run's first weights arrive.
Encoded Multiplier::own_rows(const Product& product, const RowBlock& block, Run run, int seat,
                             const Claim& claim) const {
  uint8_t* const own = workspace_.own(seat);
  const Encoded x{own + scales_bytes(tallest_),     encoded_stride_, lines_,
                  reinterpret_cast<RowScale*>(own), false,           block.encoding};
  const int64_t list = has_one_list_ ? 0 : product.node;
  if (!workspace_.label(seat).change_to({claim.serial(), list << 32 | product.block})) return x;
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

void Multiply::append_to(Program& program) {
  products_.finish();
  multiplier_.prepare(program, products_.extent(), true);
  const std::pmr::vector<Product>& list = products_.list();
  const int spans = list.size() <= Lookahead::kMaxSpans ? int(list.size()) : 0;
  SpanList slabs(multiplier_.knobs(), program.team().node_ends, program.array<Span>(size_t(spans)), spans);
  for (const Product& product : list) slabs.add(product.slab);
  weights_ = slabs.weights();

  const Lines own(this, &products_.extent()), blocks(products_.blocks());
  Stage stage = multiplier_.stage_of(*this);
  stage.description = {own, Lines(list), blocks};
  stage.products = (list.back().start + list.back().cost()) * kPanelWidth * kQuadInputs / kCostOfARow;
  stage.bytes = products_.bytes();
  if (multiplier_.quantizes_first()) {
    const int rows = products_.extent().rows, shares = std::min(stage.shares, rows);
    program.append({&quantizer_, shares, rows >= 8 * shares ? 4 : 1, {own, blocks}});
  } else if (!stage.waits) {
    stage.input = products_.blocks()[0].rows.first_lines();
  }
  program.append(stage, &weights_);
}

}  // namespace intelgemm
