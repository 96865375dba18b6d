#include "ops/multiply.h"

#include <algorithm>

#include "ops/partial_sums.h"
#include "ops/span_list.h"
#include "runtime/chores.h"
#include "runtime/float_mode.h"

namespace intelgemm {
namespace {

// The streams with which a run starts.
Warmup warmup_for(const Knobs& knobs, const Slab& slab, const Run& run) {
  const uintptr_t address = uintptr_t(slab.at(run.panel, run.quad_begin));
  const int64_t lines = slab.bytes_of(run.quads()) / kLine;
  if (run.width == 1 && knobs.fold > 1) {
    const int streams = fold_for(knobs, run);
    const int64_t length = lines / streams;
    return {.address = address, .stream_step = length * kLine, .streams = streams, .lines_left = length};
  }
  const int adjacent_steps = run.advance == 1 ? run.steps : 1;
  return {.address = address,
          .stream_step = run.spacing * slab.panel_bytes(),
          .streams = run.width,
          .lines_left = lines * adjacent_steps};
}

}  // namespace

Multiplier::Multiplier(Program& program, const Knobs& knobs, Rounding rounding)
    : knobs_(knobs),
      planes_(planes_of(rounding)),
      rounding_(rounding),
      trace_(program.trace()),
      workspace_(program.workspace()),
      node_ends_(program.team().node_ends) {}

void Multiplier::prepare(Program& program, const Extent& extent, bool has_one_list) {
  has_one_list_ = has_one_list;
  rows_ = extent.rows;
  tallest_ = extent.tallest;
  lines_ = int(ceil_div(extent.widest, kLine));
  sum_words_ = extent.sum_words;
  for (uint32_t left = extent.arithmetics; left != 0; left &= left - 1) {
    const auto arithmetic = Arithmetic(__builtin_ctz(left));
    encoded_stride_ =
        std::max(encoded_stride_, encoded_stride(*knobs_.kernels, extent.widest, arithmetic, rounding_));
  }
  settle_knobs(extent);
  reserve_memory(program.workspace(), extent);
}

// Fits the planner's knobs to the rows at hand, and decides who quantizes them.
inline void Multiplier::settle_knobs(const Extent& extent) {
  const int nodes = int(node_ends_.size());
  const int threads = knobs_.threads;
  if (tallest_ > knobs_.kernels->limits.streamed_rows || knobs_.depth > 0) knobs_.keep_to_four_streams();
  const bool is_tall = tallest_ > kMaxDecodeRows;
  if (is_tall) {
    // With this many panels or blocks for each thread, neither splitting nor sharing has anything to gain.
    constexpr int kManyPanels = 256;
    constexpr int kManyBlocks = 4;
    if (tallest_ > kMaxSplitRows || extent.panels >= kManyPanels * threads / nodes) knobs_.split_ic = false;
    knobs_.share_rows = extent.blocks < (has_one_list_ ? kManyBlocks * threads : 2 * threads / nodes);
  }
  if (knobs_.share_rows) {
    sharing_ = is_tall && has_one_list_ ? Sharing::team : Sharing::node;
    const int eager_threads = 2 * std::max(rows_, 1);  // on each node
    eager_spacing_ = std::max(threads / nodes / eager_threads, 1);
  }
}

inline void Multiplier::reserve_memory(Workspace& workspace, const Extent& extent) {
  const int64_t rows = padded_rows();
  floats_offset_ = knobs_.share_rows ? 0 : int(scales_bytes(tallest_) + rows * encoded_stride_);
  sums_offset_ = floats_offset_ + int(2 * round_up(extent.widest, kLineFloats) * kFloatBytes);
  const int open_panels = knobs_.depth > 0 ? knobs_.span_panels() : kMaxStreams;
  workspace.reserve_private(sums_offset_ + rows * open_panels * sum_words_ * kLine);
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
  return {
      .task = &task, .shares = knobs_.threads, .chunks = knobs_.chunks, .waits = sharing_ == Sharing::node};
}

// The memory holds all the rows' scales, and then the encoded rows.
Encoded Multiplier::shared_rows(uint8_t* memory, const RowBlock& block) const {
  auto* const scales = reinterpret_cast<RowScale*>(memory);
  uint8_t* const x = memory + scales_bytes(rows_) + block.first * planes_ * encoded_stride_;
  return {.x = x,
          .stride = encoded_stride_,
          .lines = lines_,
          .scales = scales + block.first,
          .is_shared = true,
          .encoding = block.encoding};
}

void Multiplier::quantize(const Products& products, int seat, Claim& claim) const {
  const DefaultFloatMode mode;
  const int shares = std::min(knobs_.threads, rows_);
  const int share_first = rows_ * claim.share() / shares;
  const int share_end = rows_ * (claim.share() + 1) / shares;
  const Trace::Scope traced(trace_, seat, Activity::quantize);
  Warmup none;
  do {
    const ChunkRange chunk = chunk_range(share_first, share_end, claim);
    for (const RowBlock& block : products.blocks()) {
      const int first = std::max(int(chunk.first) - block.first, 0);
      const int end = std::min(int(chunk.end) - block.first, block.rows.count());
      for (int row = first; row < end; ++row) {
        block.rows.row_range(row, 1).prefetch_computed();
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
      const Encoded x = sharing_ == Sharing::seat   ? seat_rows(product, block, run, seat, claim)
                        : sharing_ == Sharing::node ? node_rows(product, block, seat, claim)
                                                    : shared_rows(workspace_.shared(), block);
      multiply_run(product, run, x, seat);
    });
  } while (claim.next());
  knobs_.kernels->leave(saved);
}

void Multiplier::rehearse(const Products& products, int seat) const {
  const int seats = node_ends_.back();
  if (!owns_a_share(seat, seats, knobs_.threads)) return;
  const int share = first_share_from(seat, seats, knobs_.threads);
  Lines(this, this + 1).fetch();
  Lines(&workspace_, &workspace_ + 1).fetch();
  Share(products.list(), knobs_, node_ends_, share).for_each_run([&](const Run& run) {
    const Product& product = products.list()[run.workload];
    const RowBlock& block = products.blocks()[product.block];
    Lines(&product, &product + 1).fetch();
    Lines(&block, &block + 1).fetch();
    if (sharing_ != Sharing::seat && !is_eager(share)) return;
    block.rows.prefetch_factors();
    if (block.encoding.factors) prefetch_range(block.encoding.factors, block.rows.ic() * kFloatBytes);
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
Encoded Multiplier::seat_rows(const Product& product, const RowBlock& block, Run run, int seat,
                              const Claim& claim) const {
  uint8_t* const memory = workspace_.private_memory(seat);
  const Encoded x{.x = memory + scales_bytes(tallest_),
                  .stride = encoded_stride_,
                  .lines = lines_,
                  .scales = reinterpret_cast<RowScale*>(memory),
                  .is_shared = false,
                  .encoding = block.encoding};
  const int64_t list = has_one_list_ ? 0 : product.node;  // each list numbers its blocks for itself
  const Label label{.stage = claim.serial(), .contents = list << 32 | product.block};
  const bool is_stale = workspace_.label(seat).change_to(label);
  if (!is_stale) return x;

  const Trace::Scope traced(trace_, seat, Activity::quantize);
  Warmup warmup = warmup_for(knobs_, product.slab, run);
  if (knobs_.threads > 1) block.rows.prefetch_computed();
  for (int row = 0; row < block.rows.count(); ++row)
    encode_row(*knobs_.kernels, block.rows, row, rounding_, float_rows(seat), x, warmup);
  return x;
}

void Multiply::append_to(Program& program) {
  products_.finish();
  multiplier_.prepare(program, products_.extent(), /*has_one_list=*/true);
  const std::pmr::vector<Product>& list = products_.list();
  const int room = list.size() <= Lookahead::kMaxSpans ? int(list.size()) : 0;
  SpanList spans(multiplier_.knobs(), program.team().node_ends, program.array<Span>(size_t(room)), room);
  for (const Product& product : list) spans.add(product.slab);
  weights_ = spans.weights();

  const Lines task_lines(this, &products_.extent());
  const Lines block_lines(products_.blocks());
  Stage stage = multiplier_.stage_of(*this);
  stage.description = {task_lines, Lines(list), block_lines};
  stage.products = list.back().end() * kPanelWidth * kQuadInputs / kCostOfARow;
  stage.bytes = products_.bytes();
  if (multiplier_.quantizes_first()) {
    const int rows = products_.extent().rows;
    const int shares = std::min(stage.shares, rows);
    const bool has_long_shares = rows >= 8 * shares;
    program.append({.task = &quantizer_,
                    .shares = shares,
                    .chunks = has_long_shares ? 4 : 1,
                    .description = {task_lines, block_lines}});
  } else if (!stage.waits) {
    stage.input = products_.blocks()[0].rows.first_lines();
  }
  program.append(stage, &weights_);
}

}  // namespace intelgemm
