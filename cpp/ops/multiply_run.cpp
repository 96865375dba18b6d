// What a thread does with one run of a multiply: it calls the kernels in the order that suits its caches.
#include "ops/multiply.h"

namespace intelgemm {
namespace {

constexpr int kFewThreads = 2;

void aim(Dot& dot, const Slab& slab, const Encoded& x, int panel, int first_quad, int end_quad) {
  dot.weights = slab.at(panel, first_quad);
  dot.x = x.x + first_quad * kQuadInputs;
  dot.first_quad = first_quad;
  dot.quads = end_quad - first_quad;
}

}  // namespace

void Multiplier::multiply_run(const Product& product, const Run& run, const Encoded& x, int seat) const {
  const Slab& slab = product.slab;
  const Trace::Scope traced(trace_, seat, Activity::stream, slab.node,
                            slab.bytes_of(run.quad_end - run.quad_begin) * run.steps * run.width);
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
  if (knobs_.depth > 0) return multiply_in_blocks(product, run, x, dot, seat);
  stream(product, run, x, dot, seat);
}

// For few rows, which take each weight as it arrives from memory.
void Multiplier::stream(const Product& product, const Run& run, const Encoded& x, Dot& dot, int seat) const {
  const Slab& slab = product.slab;
  dot.sums = sums(seat);
  dot.ahead = knobs_.distance;
  dot.accumulate = false;
  for (int step = 0, panel = run.panel; step < run.steps; ++step, panel += run.advance) {
    dot.following = step + 1 < run.steps || run.continues ? run.advance * slab.panel_bytes() : 0;
    // A thread's report shows only after its last stores, so it asks for their lines early.
    if (step + 1 == run.steps && knobs_.threads > 1 && run.width <= kBundlePanels) {
      for (int row = 0; row < product.out.rows; ++row) {
        for (int i = 0; i < run.width; ++i)
          prefetch_to_write(product.out.at(row, slab.first_channel(panel + i * run.spacing)));
      }
    }
    aim(dot, slab, x, panel, run.quad_begin, run.quad_end);
    knobs_.kernels->for_format[slab.format->id].dot(dot);
    if (dot.quads < slab.quads &&
        !add_partial_sums({product, panel, run.width, 1, x, dot.sums}, dot.quads, seat))
      continue;

    // Many panels take so long to finish that memory would fall idle, so it fetches the next step's.
    const int64_t bytes = slab.bytes_of(dot.quads);
    Warmup next{uintptr_t(dot.weights + bytes) + dot.ahead, dot.panel_step, dot.panels, bytes / kLine};
    for (int done = 0; done < run.width; done += kBundlePanels) {
      if (run.width > kBundlePanels && dot.following > 0) next.fetch(2 * run.width);
      int32_t* const own = dot.sums + done * kPanelWidth * dot.rows * slab.format->sum_words;
      const int width = std::min(run.width - done, kBundlePanels);
      Tile tile{product, panel + done * run.spacing, width, run.spacing, x, own};
      finish(tile, product.out.rows);
    }
  }
}

// For many rows, which pass over a block of weights while it is in L1 and the next one is prefetched. If the
// rows do not fit L2, several steps pass over one span of them before any goes on to the next.
void Multiplier::multiply_in_blocks(const Product& product, const Run& run, const Encoded& x, Dot& dot,
                                    int seat) const {
  const Slab& slab = product.slab;
  const int quads = run.quad_end - run.quad_begin, words = slab.format->sum_words;
  const int depth = int(round_up(ceil_div(knobs_.depth, kQuadInputs), product.cut_quads));
  const int span = knobs_.span > 0 ? int(round_up(ceil_div(knobs_.span, kQuadInputs), depth)) : quads;
  const int side_by_side = kBundlePanels / run.width;  // the steps whose sums share rows
  const int together = span < quads ? knobs_.span_panels() / kBundlePanels * side_by_side : 1;
  auto offset_of = [&](int step, int quad) {
    return int64_t(step) * run.width * slab.panel_bytes() + slab.bytes_of(quad);
  };
  // Threads that all began with the same inputs would queue for those lines of the rows.
  auto start_of = [&](int begin) {
    const int blocks = int(ceil_div(std::min(span, run.quad_end - begin), depth));
    return begin + (node_ends_.back() > kFewThreads ? seat % blocks * depth : 0);
  };
  dot.following = 0;

  for (int first = 0; first < run.steps; first += together) {
    const int last = std::min(first + together, run.steps) - 1;
    for (int begin = run.quad_begin; begin < run.quad_end; begin += span) {
      const int end = std::min(begin + span, run.quad_end);
      const bool completes = end == run.quad_end;
      for (int step = first; step <= last; ++step) {
        const int slot = step - first;
        dot.sums = sums(seat) + (slot / side_by_side * (tallest_ + kAmxRows) * kSumsStride +
                                 slot % side_by_side * run.width * kPanelWidth) *
                                    words;
        Tile tile{product, run.panel + step * run.advance, run.width, 1, x, dot.sums};
        std::pair<const Multiplier*, Tile*> context(this, &tile);
        dot.context = &context;
        auto finish_early = [](void* stored, int rows) {
          const auto [self, own] = *static_cast<decltype(context)*>(stored);
          self->finish(*own, rows / self->planes_);
        };
        const int64_t after = step < last ? offset_of(step + 1, start_of(begin))
                              : completes ? offset_of(step + 1, start_of(run.quad_begin))
                                          : offset_of(first, start_of(end));
        const int start = start_of(begin);
        int quad = start;
        do {
          const int next = quad + depth < end ? quad + depth : begin;
          aim(dot, slab, x, tile.panel, quad, std::min(quad + depth, end));
          dot.accumulate = begin > run.quad_begin || quad != start;
          dot.ahead = (next == start ? after : offset_of(step, next)) - offset_of(step, quad);
          dot.rows_done = next == start && completes && quads == slab.quads ? +finish_early : nullptr;
          knobs_.kernels->for_format[slab.format->id].dot(dot);
          quad = next;
        } while (quad != start);
        if (completes && (quads == slab.quads || add_partial_sums(tile, quads, seat)))
          finish(tile, product.out.rows);
      }
    }
  }
}

// Returns whether the tile's sums are now complete.
bool Multiplier::add_partial_sums(const Tile& tile, int quads, int seat) const {
  INTELGEMM_ASSERT(knobs_.split_ic && tile.width <= knobs_.cut_panels());
  const Trace::Scope traced(trace_, seat, Activity::reduce);
  const Slab& slab = tile.product.slab;
  const int index = tile.product.first_panel + tile.panel;
  PartialSums& partial = workspace_.sum_counters.of<PartialSums>(slab.node)[index];
  uint8_t* const totals = workspace_.partial_sums.of(slab.node) + index * partial_sums_bytes();
  const int rows = tile.product.out.rows * planes_, words = slab.format->sum_words;
  auto add = [&](auto* sums) {
    return partial.add(sums, totals, rows, tile.width * words * kLine, quads, slab.quads);
  };
  return words == 1 ? add(reinterpret_cast<uint32_t*>(tile.sums)) : add(reinterpret_cast<double*>(tile.sums));
}

// Writes the outputs of the rows before `end_row` that are not finished yet.
void Multiplier::finish(Tile& tile, int end_row) const {
  const Slab& slab = tile.product.slab;
  const Output& out = tile.product.out;
  const int64_t panel_out = kPanelWidth * size_of(out.dtype);
  const int first = std::exchange(tile.finished_rows, end_row);
  if (first == end_row) return;
  Finish f;
  f.sums = tile.sums + first * planes_ * kSumsStride * slab.format->sum_words;
  f.row_scales = tile.x.scales + first;
  f.trailer = slab.trailer(tile.panel);
  f.panel_step = tile.spacing * slab.panel_bytes();
  f.out = out.at(first, slab.first_channel(tile.panel));
  f.out_stride = out.stride;
  f.out_step = tile.spacing * panel_out;
  f.rows = end_row - first;
  f.planes = planes_;
  f.panels = tile.width;
  f.last_width = slab.channels(tile.panel + (tile.width - 1) * tile.spacing);
  f.dtype = out.dtype;
  f.has_bias = slab.has_bias;
  f.adds = out.adds;
  f.bypass_cache =
      !out.adds && rows_ * out.stride >= knobs_.stream_bytes && tile.spacing == 1 &&
      f.last_width == kPanelWidth &&
      (uintptr_t(f.out) | uintptr_t(out.stride) | uintptr_t(tile.width * panel_out)) % kLine == 0;
  knobs_.kernels->for_format[slab.format->id].finish(f);
}

}  // namespace intelgemm
