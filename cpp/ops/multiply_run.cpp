// What a thread does with one run of a multiply: it calls the kernels in the order that suits its caches.
#include <algorithm>

#include "ops/multiply.h"
#include "ops/partial_sums.h"
#include "runtime/lines.h"

namespace intelgemm {
namespace {

// Points `dot` at some quads of a panel, and at the inputs for them.
void aim(Dot& dot, const Slab& slab, const Encoded& x, int panel, int first_quad, int end_quad) {
  dot.weights = slab.at(panel, first_quad);
  dot.x = x.x + first_quad * kQuadInputs;
  dot.first_quad = first_quad;
  dot.quads = end_quad - first_quad;
}

// Asks for the lines that the step which starts with this panel will write.
void prefetch_outputs(const Product& product, const Run& run, int panel) {
  for (int row = 0; row < product.out.rows; ++row) {
    for (int i = 0; i < run.width; ++i)
      prefetch_to_write(product.out.at(row, product.slab.first_channel(panel + i * run.spacing)));
  }
}

}  // namespace

// How a run with many rows is cut. Its quads are cut into *spans*, over which the rows fit L2, and those into
// *blocks* of weights, which fit L1. A span is named by its first quad.
class Multiplier::Blocking {
 public:
  // A thread begins each span at block number `stagger`, and wraps around.
  Blocking(const Knobs& knobs, const Product& product, const Run& run, int stagger)
      : slab_(product.slab),
        run_(run),
        stagger_(stagger),
        block_quads_(int(round_up(ceil_div(knobs.depth, kQuadInputs), product.cut_quads))),
        span_quads_(knobs.span > 0 ? int(round_up(ceil_div(knobs.span, kQuadInputs), block_quads_))
                                   : run.quads()) {}

  const Run& run() const { return run_; }
  int block_quads() const { return block_quads_; }
  int span_quads() const { return span_quads_; }
  int end_of(int span) const { return std::min(span + span_quads_, run_.quad_end); }

  // The quad at which the thread begins a span.
  int start_in(int span) const {
    if (stagger_ == 0) return span;
    const int blocks = int(ceil_div(end_of(span) - span, block_quads_));
    return span + stagger_ % blocks * block_quads_;
  }
  // The bytes from the start of the run's first panel to a quad of a step.
  int64_t offset_of(int step, int quad) const {
    return int64_t(step) * run_.width * slab_.panel_bytes() + slab_.bytes_of(quad);
  }
  // The offset of the weights that are read after this step's span, while the steps [first_step, end_step)
  // go through the spans together.
  int64_t offset_after(int step, int span, int first_step, int end_step) const {
    if (step + 1 < end_step) return offset_of(step + 1, start_in(span));
    if (end_of(span) < run_.quad_end) return offset_of(first_step, start_in(end_of(span)));
    return offset_of(end_step, start_in(run_.quad_begin));
  }

 private:
  const Slab& slab_;
  const Run& run_;
  const int stagger_;
  const int block_quads_;
  const int span_quads_;
};

void Multiplier::multiply_run(const Product& product, const Run& run, const Encoded& x, int seat) const {
  const Slab& slab = product.slab;
  const int64_t bytes = slab.bytes_of(run.quads()) * run.steps * run.width;
  const Trace::Scope traced(trace_, seat, Activity::stream, slab.node, bytes);
  Dot dot;
  dot.format = slab.format;
  dot.panels = run.width;
  dot.panel_step = run.spacing * slab.panel_bytes();
  dot.fold = fold_for(knobs_, run);
  dot.rows = product.out.rows * planes_;
  dot.x_stride = x.stride;
  dot.x_lines = x.lines;
  dot.has_outliers = rounding_ == Rounding::int8_plus;
  dot.hint = knobs_.hint;
  if (knobs_.depth > 0) {
    multiply_in_blocks(product, run, x, dot, seat);
  } else {
    stream(product, run, x, dot, seat);
  }
}

// Finishes the panels of the step that `dot` has just multiplied, a bundle at a time.
inline void Multiplier::finish_step(const Product& product, const Run& run, int panel, const Encoded& x,
                                    const Dot& dot) const {
  const Slab& slab = product.slab;
  // Many panels take so long to finish that memory would fall idle, so it fetches the next step's.
  const bool fetches_next = run.width > kBundlePanels && dot.following > 0;
  const int64_t bytes = slab.bytes_of(dot.quads);
  Warmup next{.address = uintptr_t(dot.weights + bytes) + dot.ahead,
              .stream_step = dot.panel_step,
              .streams = dot.panels,
              .lines_left = bytes / kLine};
  for (int done = 0; done < run.width; done += kBundlePanels) {
    if (fetches_next) next.fetch(2 * run.width);
    Tile tile{.product = product,
              .panel = panel + done * run.spacing,
              .width = std::min(run.width - done, kBundlePanels),
              .spacing = run.spacing,
              .x = x,
              .sums = dot.sums + done * kPanelWidth * dot.rows * slab.format->sum_words};
    finish(tile, product.out.rows);
  }
}

// For few rows, which take each weight as it arrives from memory.
void Multiplier::stream(const Product& product, const Run& run, const Encoded& x, Dot& dot, int seat) const {
  const Slab& slab = product.slab;
  dot.sums = sums(seat);
  dot.ahead = knobs_.distance;
  dot.accumulate = false;
  for (int step = 0; step < run.steps; ++step) {
    const int panel = run.panel + step * run.advance;
    const bool is_last = step + 1 == run.steps;
    dot.following = !is_last || run.continues ? run.advance * slab.panel_bytes() : 0;
    // A thread's report shows only after its last stores, so it asks for their lines early.
    if (is_last && knobs_.threads > 1 && run.width <= kBundlePanels) prefetch_outputs(product, run, panel);
    aim(dot, slab, x, panel, run.quad_begin, run.quad_end);
    knobs_.kernels->of(slab.format->arithmetic).dot(dot);
    if (dot.quads < slab.quads) {
      const Tile part{.product = product, .panel = panel, .width = run.width, .x = x, .sums = dot.sums};
      const bool is_complete = add_partial_sums(part, dot.quads, seat);
      if (!is_complete) continue;
    }
    finish_step(product, run, panel, x, dot);
  }
}

// Multiplies one span of one step, a block at a time, and prefetches the next block meanwhile. During the
// last one that is the weights at `offset_after`.
inline void Multiplier::multiply_span(const Blocking& blocking, int step, int span, int64_t offset_after,
                                      Tile& tile, Dot& dot) const {
  // In the last block of whole panels, a kernel may have rows finished as their sums become complete.
  struct Finisher {
    const Multiplier& multiplier;
    Tile& tile;

    static void rows_done(void* context, int planes_done) {
      const Finisher& self = *static_cast<const Finisher*>(context);
      self.multiplier.finish(self.tile, planes_done / self.multiplier.planes_);
    }
  };
  Finisher finisher{.multiplier = *this, .tile = tile};
  dot.context = &finisher;

  const Slab& slab = tile.product.slab;
  const Run& run = blocking.run();
  const int start = blocking.start_in(span);
  const int end = blocking.end_of(span);
  const bool completes_panels = end == run.quad_end && run.quads() == slab.quads;
  int quad = start;
  do {
    const int block_end = std::min(quad + blocking.block_quads(), end);
    const int next = block_end < end ? block_end : span;
    const bool is_last = next == start;
    aim(dot, slab, tile.x, tile.panel, quad, block_end);
    dot.accumulate = span > run.quad_begin || quad != start;
    dot.ahead = (is_last ? offset_after : blocking.offset_of(step, next)) - blocking.offset_of(step, quad);
    dot.rows_done = is_last && completes_panels ? &Finisher::rows_done : nullptr;
    knobs_.kernels->of(slab.format->arithmetic).dot(dot);
    quad = next;
  } while (quad != start);
  dot.context = nullptr;
}

// For many rows, which pass over a block of weights while it is in L1 and the next one is prefetched. If the
// rows do not fit L2, several steps pass over one span of them before any goes on to the next.
void Multiplier::multiply_in_blocks(const Product& product, const Run& run, const Encoded& x, Dot& dot,
                                    int seat) const {
  constexpr int kFewThreads = 2;
  const Slab& slab = product.slab;
  // Many threads that all began with the same inputs would queue for those lines of the rows.
  const Blocking blocking(knobs_, product, run, /*stagger=*/node_ends_.back() > kFewThreads ? seat : 0);

  // Sums are kept in tables that are a bundle wide, so narrow steps share a table.
  const int steps_per_table = kBundlePanels / run.width;
  const bool has_spans = blocking.span_quads() < run.quads();
  const int steps_together = has_spans ? knobs_.span_panels() / kBundlePanels * steps_per_table : 1;
  auto sums_of = [&](int index) {
    const int table_start = index / steps_per_table * padded_rows() * kSumsStride;
    const int column = index % steps_per_table * run.width * kPanelWidth;
    return sums(seat) + (table_start + column) * slab.format->sum_words;
  };

  dot.following = 0;
  for (int first_step = 0; first_step < run.steps; first_step += steps_together) {
    const int end_step = std::min(first_step + steps_together, run.steps);
    for (int span = run.quad_begin; span < run.quad_end; span += blocking.span_quads()) {
      for (int step = first_step; step < end_step; ++step) {
        dot.sums = sums_of(step - first_step);
        dot.are_rows_new = x.is_shared && step == first_step && (step == 0 || has_spans);
        const int panel = run.panel + step * run.advance;
        Tile tile{.product = product, .panel = panel, .width = run.width, .x = x, .sums = dot.sums};
        multiply_span(blocking, step, span, blocking.offset_after(step, span, first_step, end_step), tile,
                      dot);
        if (blocking.end_of(span) < run.quad_end) continue;
        bool is_complete = run.quads() == slab.quads;
        if (!is_complete) is_complete = add_partial_sums(tile, run.quads(), seat);
        if (is_complete) finish(tile, product.out.rows);
      }
    }
  }
}

// Adds the tile's sums to those of other threads, and returns whether they are now complete.
bool Multiplier::add_partial_sums(const Tile& tile, int quads, int seat) const {
  INTELGEMM_ASSERT(knobs_.split_ic && tile.width <= knobs_.cut_panels());
  const Trace::Scope traced(trace_, seat, Activity::reduce);
  const Slab& slab = tile.product.slab;
  const int index = tile.product.first_panel + tile.panel;
  PartialSums& partial = workspace_.sum_counters.of<PartialSums>(slab.node)[index];
  uint8_t* const totals = workspace_.partial_sums.of(slab.node) + index * partial_sums_bytes();
  const int rows = tile.product.out.rows * planes_;
  const int words = slab.format->sum_words;
  const int row_bytes = tile.width * words * kLine;
  if (slab.format->arithmetic == Arithmetic::groups) {
    auto* const doubles = reinterpret_cast<double*>(tile.sums);
    return partial.add(doubles, kSumsStride, totals, rows, row_bytes, quads, slab.quads);
  }
  auto* const integers = reinterpret_cast<uint32_t*>(tile.sums);
  return partial.add(integers, words * kSumsStride, totals, rows, row_bytes, quads, slab.quads);
}

// Writes the outputs of the rows before `end_row` that are not finished yet.
void Multiplier::finish(Tile& tile, int end_row) const {
  const int first_row = tile.finished_rows;
  if (first_row == end_row) return;
  tile.finished_rows = end_row;

  const Slab& slab = tile.product.slab;
  const Output& out = tile.product.out;
  const int64_t panel_out_bytes = kPanelWidth * size_of(out.dtype);
  Finish work;
  work.sums = tile.sums + first_row * planes_ * kSumsStride * slab.format->sum_words;
  work.row_scales = tile.x.scales + first_row;
  work.trailer = slab.trailer(tile.panel);
  work.panel_step = tile.spacing * slab.panel_bytes();
  work.out = out.at(first_row, slab.first_channel(tile.panel));
  work.out_stride = out.stride;
  work.out_step = tile.spacing * panel_out_bytes;
  work.rows = end_row - first_row;
  work.planes = planes_;
  work.panels = tile.width;
  work.last_width = slab.channels(tile.panel + (tile.width - 1) * tile.spacing);
  work.dtype = out.dtype;
  work.has_bias = slab.has_bias;
  work.adds = out.adds;

  auto writes_whole_lines = [&] {
    if (tile.spacing != 1 || work.last_width != kPanelWidth) return false;
    return (uintptr_t(work.out) | uintptr_t(out.stride) | uintptr_t(tile.width * panel_out_bytes)) % kLine ==
           0;
  };
  work.bypass_cache = !out.adds && rows_ * out.stride >= knobs_.stream_bytes && writes_whole_lines();
  knobs_.kernels->of(slab.format->arithmetic).finish(work);
}

}  // namespace intelgemm
