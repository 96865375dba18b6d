#include "ops/multiply.h"

#include "ops/partial_sums.h"
#include "runtime/float_mode.h"

namespace intelgemm {
namespace {

// Every stream starts slowly, so more than four are worth it only if each is about a page long.
int fold_for(const Knobs& knobs, const Run& run) {
  constexpr int kShortest = 48;
  return std::min(knobs.fold, std::max((run.quad_end - run.quad_begin) / kShortest * run.width / 4 * 4, 4));
}

}  // namespace

// A seat's own memory. The encoded rows follow it, and then one row of floats.
struct alignas(kLine) Multiply::Scratch {
  RowScale scales[kMaxDecodeRows];
  alignas(kLine) int32_t sums[(kMaxBlockRows + kAmxRows) * kSumsStride];

  uint8_t* encoded() { return reinterpret_cast<uint8_t*>(this + 1); }
};

Multiply::Multiply(Program& program, const Knobs& knobs, int planes)
    : knobs_(knobs),
      planes_(planes),
      trace_(program.trace()),
      workspace_(program.workspace()),
      node_ends_(program.team().node_ends),
      products_(program.memory()),
      blocks_(program.memory()) {}

Multiply& Multiply::start(Program& program, const Knobs& knobs, int planes, size_t takes, size_t slabs) {
  Multiply& multiply = program.make<Multiply>(program, knobs, planes);
  multiply.products_.reserve(slabs);
  multiply.blocks_.reserve(takes);
  return multiply;
}

void Multiply::take(const Rows& rows) {
  first_taken_block_ = blocks_.size();
  const int count = rows.count(), height = int(rows_per_block(knobs_, count, planes_));
  for (int first = 0; first < count; first += height)
    blocks_.push_back({rows.row_range(first, std::min(height, count - first)), rows_ + first});
  rows_ += count;
  tallest_ = std::max(tallest_, height * planes_);
  widest_ = std::max(widest_, rows.ic());
}

void Multiply::times(const Slab& slab, const Output& out) {
  INTELGEMM_ASSERT(out.columns == slab.oc && slab.quads == ceil_div(blocks_.back().rows.ic(), kQuadInputs));
  int first = 0;
  for (size_t block = first_taken_block_; block < blocks_.size(); ++block) {
    const int rows = blocks_[block].rows.count(), cost = quad_cost(knobs_, rows, planes_);
    const Workload workload{0, slab.panels, slab.quads, slab.format->cut_quads, cost, slab.node};
    products_.push_back({workload, slab, {out.row_range(first, rows), out.adds}, int(block), panels_});
    panels_ += slab.panels;
    first += rows;
  }
}

void Multiply::append_to(Program& program) {
  if (tallest_ > knobs_.kernels->limits.streamed_rows || knobs_.depth > 0) knobs_.keep_to_four_streams();
  if (tallest_ > kMaxDecodeRows) {
    knobs_.split_ic = false;
    knobs_.share_rows = true;
  }
  lay_out(products_);
  list_weights();
  encoded_stride_ = encoded_stride(*knobs_.kernels, widest_);
  first_label_ = program.new_labels(blocks_.size());
  reserve(program.workspace());

  const Lines own(this, &quantizer_ + 1), blocks(blocks_);
  Stage stage{this, knobs_.threads, knobs_.chunks, {own, Lines(products_), blocks}};
  if (knobs_.share_rows) {
    const int shares = quantizing_shares();
    program.append({&quantizer_, shares, rows_ >= 8 * shares ? 4 : 1, {own, blocks}});
  } else {
    stage.input = blocks_[0].rows.first_lines();
  }
  program.append(stage, &weights_);
}

void Multiply::reserve(Workspace& workspace) const {
  workspace.reserve_own(int64_t(sizeof(Scratch)) + kMaxDecodeRows * encoded_stride_ +
                        round_up(widest_, kPanelWidth) * int64_t(sizeof(float)));
  if (knobs_.split_ic) workspace.reserve_partial_sums(panels_ * int64_t(sizeof(PartialSums)));
  if (knobs_.share_rows)
    workspace.reserve_shared(shared_scales_bytes() + (rows_ * planes_ + kAmxRows) * encoded_stride_);
}

void Multiply::list_weights() {
  weights_.shares = knobs_.threads;
  weights_.stripes = knobs_.depth > 0 ? 1 : knobs_.panels;
  weights_.streams = std::max({knobs_.panels, knobs_.fold, 4});
  weights_.grain = int(products_[0].slab.panel_bytes() / kLine);
  weights_.count = products_.size() <= Lookahead::kMaxSpans ? int(products_.size()) : 0;
  for (int i = 0; i < weights_.count; ++i) {
    const Slab& slab = products_[size_t(i)].slab;
    const auto [first, end] = shares_of_node(knobs_.threads, node_ends_, slab.node);
    weights_.spans[i] = {uintptr_t(slab.data), uint32_t(slab.bytes() / kLine), uint16_t(first),
                         uint16_t(end)};
  }
}

Multiply::Scratch& Multiply::scratch(int seat) const {
  return *reinterpret_cast<Scratch*>(workspace_.own(seat));
}

float* Multiply::float_row(int seat) const {
  return reinterpret_cast<float*>(scratch(seat).encoded() + kMaxDecodeRows * encoded_stride_);
}

// The shared memory holds all the rows' scales, and then the encoded rows.
Encoded Multiply::shared_rows(const RowBlock& block) const {
  uint8_t* const memory = workspace_.shared();
  return {memory + shared_scales_bytes() + block.first * planes_ * encoded_stride_, encoded_stride_,
          int(ceil_div(widest_, kLine)), reinterpret_cast<RowScale*>(memory) + block.first};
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
        encode_row(*multiply.knobs_.kernels, block.rows, row, multiply.planes_, multiply.float_row(seat),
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
  Scratch& own = scratch(seat);
  const Encoded x{own.encoded(), encoded_stride_, int(ceil_div(widest_, kLine)), own.scales, false};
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
    encode_row(*knobs_.kernels, block.rows, row, planes_, float_row(seat), x, warmup);
  return x;
}

void Multiply::multiply_run(const Run& run, int seat) const {
  const Product& product = products_[size_t(run.workload)];
  const Slab slab = product.slab;
  const Encoded x = rows_for(run, seat);
  const Trace::Scope traced(trace_, seat, Activity::stream);
  const int64_t panel_bytes = slab.panel_bytes();
  const int quads = run.quad_end - run.quad_begin;
  const bool in_blocks = knobs_.depth > 0, is_partial = quads < slab.quads;
  const int depth = in_blocks ? int(round_up(ceil_div(knobs_.depth, kQuadInputs), product.cut_quads)) : quads;
  const auto kernel = knobs_.kernels->for_format[slab.format->id].dot;

  Dot dot;
  dot.panels = run.width;
  dot.panel_step = run.spacing * panel_bytes;
  dot.fold = fold_for(knobs_, run);
  dot.rows = product.out.rows * planes_;
  dot.x_stride = x.stride;
  dot.x_lines = x.lines;
  dot.sums = scratch(seat).sums;
  dot.hint = knobs_.hint;
  dot.ahead = knobs_.distance;
  INTELGEMM_ASSERT(dot.rows * ceil_div(dot.panels, kBundlePanels) <= kMaxBlockRows);
  for (int step = 0, panel = run.panel; step < run.steps; ++step, panel += run.advance) {
    dot.following = step + 1 < run.steps || run.continues ? run.advance * panel_bytes : 0;
    if (step + 1 == run.steps && knobs_.threads > 1 && !in_blocks && run.width <= kBundlePanels)
      prefetch_outputs(product, run, panel);
    for (int quad = run.quad_begin; quad < run.quad_end; quad += depth) {
      dot.weights = slab.at(panel, quad);
      dot.x = x.x + quad * kQuadInputs;
      dot.first_quad = quad;
      dot.quads = std::min(depth, run.quad_end - quad);
      dot.accumulate = quad > run.quad_begin;
      if (in_blocks) {  // prefetch the next block, which may start the next panels
        dot.ahead = quad + depth < run.quad_end ? slab.bytes_of(depth)
                                                : run.width * panel_bytes - slab.bytes_of(quad);
      }
      kernel(dot);
    }
    const Trace::Scope adding(is_partial ? trace_ : nullptr, seat, Activity::reduce);
    if (is_partial) {
      INTELGEMM_ASSERT(knobs_.split_ic && run.width == 1);
      PartialSums& sums =
          reinterpret_cast<PartialSums*>(workspace_.partial_sums())[product.first_panel + panel];
      sums.prefetch(dot.rows);
      if (!sums.add(dot.sums, dot.rows, quads, slab.quads)) continue;
    }
    finish_step(product, run, panel, x, dot);
  }
}

// A thread's report shows only after its last stores, so it asks for their lines early.
void Multiply::prefetch_outputs(const Product& product, const Run& run, int panel) const {
  for (int row = 0; row < product.out.rows; ++row) {
    for (int i = 0; i < run.width; ++i)
      prefetch_to_write(product.out.at(row, product.slab.first_channel(panel + i * run.spacing)));
  }
}

void Multiply::finish_step(const Product& product, Run run, int panel, const Encoded& x,
                           const Dot& dot) const {
  // Many panels take so long to finish that memory would fall idle, so the next step's are fetched meanwhile.
  const bool fetches_next = dot.panels > kBundlePanels && dot.following > 0;
  Warmup next{uintptr_t(dot.weights + product.slab.bytes_of(dot.quads)) + uintptr_t(dot.ahead),
              dot.panel_step, dot.panels, product.slab.bytes_of(dot.quads) / kLine};
  for (int done = 0; done < dot.panels; done += kBundlePanels) {
    if (fetches_next) next.fetch(2 * dot.panels);
    run.width = std::min(dot.panels - done, kBundlePanels);
    finish_bundle(product, run, panel + done * run.spacing, x, dot.sums + done * kPanelWidth * dot.rows);
  }
}

void Multiply::finish_bundle(const Product& product, const Run& run, int panel, const Encoded& x,
                             int32_t* sums) const {
  const Slab& slab = product.slab;
  const Output& out = product.out;
  const int64_t panel_out = kPanelWidth * size_of(out.dtype);
  Finish f;
  f.sums = sums;
  f.row_scales = x.scales;
  f.trailer = slab.trailer(panel);
  f.panel_step = run.spacing * slab.panel_bytes();
  f.out = out.at(0, slab.first_channel(panel));
  f.out_stride = out.stride;
  f.out_step = run.spacing * panel_out;
  f.rows = out.rows;
  f.planes = planes_;
  f.panels = run.width;
  f.last_width = slab.channels(panel + (run.width - 1) * run.spacing);
  f.dtype = out.dtype;
  f.has_bias = slab.has_bias;
  f.adds = out.adds;
  f.bypass_cache = !out.adds && rows_ * out.stride >= knobs_.stream_bytes && run.spacing == 1 &&
                   f.last_width == kPanelWidth &&
                   (uintptr_t(f.out) | uintptr_t(out.stride) | uintptr_t(run.width * panel_out)) % kLine == 0;
  knobs_.kernels->for_format[slab.format->id].finish(f);
}

}  // namespace intelgemm
