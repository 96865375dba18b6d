#include "ops/phase.h"

#include "runtime/float_mode.h"

namespace intelgemm {
namespace {

// Over four streams are worth their ramps only if each is about a page long.
int fold_for(const Plan& plan, const Run& run) {
  constexpr int kShortest = 48;
  return std::min(plan.fold, std::max((run.quad_end - run.quad_begin) / kShortest * run.width / 4 * 4, 4));
}

}  // namespace

// A seat's own memory, which its thread touches first. Encoded rows and a gated row follow it.
struct alignas(kLine) Phase::Scratch {
  uint64_t encoded_serial;
  int encoded_input;
  RowScale scales[kMaxDecodeRows];
  alignas(kLine) int32_t sums[(kMaxBlockRows + kTileRows) * kSumsStride];

  uint8_t* tail() { return reinterpret_cast<uint8_t*>(this + 1); }
};

void Phase::begin(const Plan& plan, int planes, Trace* trace) {
  plan_ = plan, planes_ = planes, trace_ = trace;
  rows_ = tallest_ = panels_ = widest_ = 0;
  ++serial_;
  segments_.clear(), inputs_.clear();
}

void Phase::take(const Rows& rows) {
  current_inputs_ = inputs_.size();
  const int block = int(rows_per_block(plan_, rows.count, planes_));
  for (int first = 0; first < rows.count; first += block) {
    inputs_.push_back({rows.slice(first, std::min(block, rows.count - first)), rows_ + first});
  }
  rows_ += rows.count;
  tallest_ = std::max(tallest_, block * planes_);
  widest_ = std::max(widest_, rows.ic);
}

void Phase::multiply(const Slab& slab, const Output& out) {
  Output block = out;
  for (size_t input = current_inputs_; input < inputs_.size(); ++input) {
    const int rows = inputs_[input].rows.count, cost = quad_cost(plan_, rows, planes_);
    segments_.push_back({{0, slab.panels, slab.quads, cost, slab.group}, slab, block, int(input), panels_});
    panels_ += slab.panels;
    if (block.data) block.data = static_cast<uint8_t*>(block.data) + rows * block.stride;
  }
}

void Phase::seal() {
  if (tallest_ > plan_.kernels->streamed_rows || plan_.block_quads > 0) plan_.keep_to_four_streams();
  lay_out(segments_);
  list_weights();
  lines_ = int(ceil_div(widest_, kLine));
  stride_ = encoded_stride(*plan_.kernels, widest_);
  if (tallest_ > kMaxDecodeRows) plan_.split_ic = false, plan_.share_rows = true;
  if (plan_.split_ic) meetings_.reserve(size_t(panels_) * sizeof(Meeting), false);
  if (plan_.share_rows) {
    shared_x_.reserve(size_t((rows_ * planes_ + kTileRows) * stride_), true);
    shared_scales_.reserve(size_t(rows_) * sizeof(RowScale), false);
  }
  gate_offset_ = kMaxDecodeRows * stride_;
  const int64_t needed =
      int64_t(sizeof(Scratch)) + gate_offset_ + round_up(widest_, kPanelWidth) * int64_t(sizeof(float));
  if (needed > scratch_bytes_) {
    const int64_t each = round_up(2 * needed, kPage);
    scratch_ = Pages(size_t(each * group_ends_.back()), false);
    scratch_bytes_ = each;
  }
}

void Phase::list_weights() {
  weights_.shares = plan_.threads, weights_.stripes = plan_.block_quads > 0 ? 1 : plan_.panels;
  weights_.streams = std::max({plan_.panels, plan_.fold, 4});
  weights_.count = segments_.size() <= Lookahead::kMaxSpans ? int(segments_.size()) : 0;
  if (weights_.count > 0) weights_.grain = int(segments_[0].slab.panel_bytes() / kLine);
  for (int i = 0; i < weights_.count; ++i) {
    const Slab& slab = segments_[size_t(i)].slab;
    const auto [first, end] = shares_of_group(plan_.threads, group_ends_, slab.group);
    const uint32_t lines = uint32_t(slab.panels * slab.panel_bytes() / kLine);
    weights_.spans[i] = {uintptr_t(slab.weights), lines, uint16_t(first), uint16_t(end)};
  }
}

Stage* Phase::stages(Stage* to, const Lookahead* then) const {
  const Lines own = description(), inputs(inputs_);
  Lines x;
  if (plan_.share_rows) {
    const int shares = std::min(plan_.threads, rows_);
    *to++ = {&encoder_, shares, rows_ >= 8 * shares ? 4 : 1, &weights_, {own, inputs}};
  } else {
    x = {inputs_[0].rows.data, inputs_[0].rows.stride};
  }
  *to++ = {this, plan_.threads, plan_.chunks, then, {own, Lines(segments_), inputs, x}};
  return to;
}

void Phase::reclaim() const {
  if (plan_.threads == 1) return;
  for (Lines lines : {description(), Lines(segments_), Lines(inputs_)}) lines.fetch_to_write();
}

Phase::Scratch& Phase::scratch(int seat) const {
  return *reinterpret_cast<Scratch*>(scratch_.data() + seat * scratch_bytes_);
}

Encoded Phase::shared_rows(const Input& input) const {
  return {shared_x_.data() + input.first * planes_ * stride_, stride_, lines_,
          reinterpret_cast<RowScale*>(shared_scales_.data()) + input.first};
}

void Phase::Encoder::run(int seat, Claim& claim) const {
  const DefaultFloatMode mode;
  const int shares = std::min(phase.plan_.threads, phase.rows_);
  const int begin = phase.rows_ * claim.share() / shares,
            length = phase.rows_ * (claim.share() + 1) / shares - begin;
  float* gated = reinterpret_cast<float*>(phase.scratch(seat).tail() + phase.gate_offset_);
  const Trace::Scope traced(phase.trace_, seat, Activity::quantize);
  Warmup none;
  do {
    const int first = begin + int(chunk_start(length, claim.chunk(), claim.chunks()));
    const int last = begin + int(chunk_start(length, claim.chunk() + 1, claim.chunks()));
    for (const Input& input : phase.inputs_) {
      for (int row = std::max(first - input.first, 0); row < std::min(last - input.first, input.rows.count);
           ++row) {
        encode_row(*phase.plan_.kernels, input.rows, row, phase.planes_, gated, phase.shared_rows(input),
                   none);
      }
    }
  } while (claim.next());
}

void Phase::run(int seat, Claim& claim) const {
  const DefaultFloatMode mode;
  const Share share(segments_, plan_, group_ends_, claim.share());
  ThreadState saved;
  plan_.kernels->enter(tallest_, saved);
  do {
    share.for_each_run_in(claim.chunk(), claim.chunks(), claim.is_leaders(),
                          [&](const Run& run) { multiply_run(run, seat); });
  } while (claim.next());
  plan_.kernels->leave(saved);
}

Encoded Phase::rows_for(const Run& run, int seat) const {
  Scratch& own = scratch(seat);
  const Segment& segment = segments_[size_t(run.extent)];
  const Input& input = inputs_[size_t(segment.input)];
  if (plan_.share_rows) return shared_rows(input);
  const Encoded x{own.tail(), stride_, lines_, own.scales, false};
  if (own.encoded_serial == serial_ && own.encoded_input == segment.input) return x;
  const Trace::Scope traced(trace_, seat, Activity::quantize);

  const int64_t panel_bytes = segment.slab.panel_bytes(), quads = run.quad_end - run.quad_begin;
  Warmup warmup{uintptr_t(segment.slab.weights + run.panel * panel_bytes + int64_t(run.quad_begin) * kLine),
                run.spacing * panel_bytes, run.width, quads * (run.advance == 1 ? run.steps : 1)};
  if (run.width == 1 && plan_.fold > 1) {
    warmup.streams = fold_for(plan_, run), warmup.lines_left = quads / warmup.streams,
    warmup.stream_step = warmup.lines_left * kLine;
  }
  if (plan_.threads > 1) input.rows.fetch_gated();
  for (int row = 0; row < input.rows.count; ++row) {
    encode_row(*plan_.kernels, input.rows, row, planes_, reinterpret_cast<float*>(own.tail() + gate_offset_),
               x, warmup);
  }
  own.encoded_serial = serial_, own.encoded_input = segment.input;
  return x;
}

void Phase::multiply_run(const Run& run, int seat) const {
  Scratch& own = scratch(seat);
  const Segment& segment = segments_[size_t(run.extent)];
  const Encoded x = rows_for(run, seat);
  const Trace::Scope traced(trace_, seat, Activity::stream);
  const int64_t panel_bytes = segment.slab.panel_bytes();
  const int rows = inputs_[size_t(segment.input)].rows.count * planes_, quads = run.quad_end - run.quad_begin;
  const int depth = plan_.block_quads > 0 ? plan_.block_quads : quads;
  Meeting* meeting = quads < segment.quads
                         ? reinterpret_cast<Meeting*>(meetings_.data()) + segment.first_meeting + run.panel
                         : nullptr;

  Dot dot;
  dot.panels = run.width, dot.panel_step = run.spacing * panel_bytes, dot.fold = fold_for(plan_, run);
  dot.rows = rows, dot.x_stride = x.stride, dot.x_lines = x.lines, dot.sums = own.sums;
  dot.hint = plan_.hint, dot.ahead = plan_.distance;
  for (int step = 0, panel = run.panel; step < run.steps; ++step, panel += run.advance) {
    const uint8_t* weights = segment.slab.weights + panel * panel_bytes;
    dot.following = step + 1 < run.steps || run.continues ? run.advance * panel_bytes : 0;
    if (step + 1 == run.steps && plan_.threads > 1 && plan_.block_quads == 0 && run.width <= kMaxPanels)
      claim_outputs(segment, run, panel);
    for (int quad = run.quad_begin; quad < run.quad_end; quad += depth) {
      dot.weights = weights + int64_t(quad) * kLine;
      dot.x = x.x + quad * kQuad, dot.first_quad = quad;
      dot.quads = std::min(depth, run.quad_end - quad);
      dot.accumulate = quad > run.quad_begin;
      if (plan_.block_quads > 0) {  // the next block
        dot.ahead = quad + depth < run.quad_end ? int64_t(depth) * kLine
                                                : run.width * panel_bytes - int64_t(quad) * kLine;
      }
      plan_.kernels->dot(dot);
    }
    const Trace::Scope meets(meeting ? trace_ : nullptr, seat, Activity::reduce);
    if (meeting) meeting->prefetch(rows);
    if (!meeting || meeting->arrive(own.sums, rows, quads, segment.quads))
      finish_groups(segment, run, panel, x, dot);
  }
}

void Phase::finish_groups(const Segment& segment, Run run, int panel, const Encoded& x,
                          const Dot& dot) const {
  // Many panels take so long to finish that memory would fall idle.
  const bool goes_on = dot.panels > kMaxPanels && dot.following > 0;
  Warmup next{uintptr_t(dot.weights + int64_t(dot.quads) * kLine) + uintptr_t(dot.ahead), dot.panel_step,
              dot.panels, dot.quads};
  for (int done = 0; done < dot.panels; done += kMaxPanels) {
    if (goes_on) next.fetch(2 * dot.panels);
    run.width = std::min(dot.panels - done, kMaxPanels);
    finish(segment, run, panel + done * run.spacing, x, dot.sums + done * kPanelWidth * dot.rows);
  }
}

// The last stores must drain before a thread's report shows, so their lines are asked for early.
void Phase::claim_outputs(const Segment& segment, const Run& run, int panel) const {
  const Output& out = segment.out;
  const int64_t panel_out = kPanelWidth * size_of(out.dtype);
  const uint8_t* first =
      static_cast<const uint8_t*>(out.data) + (segment.slab.first_panel + panel) * panel_out;
  for (int row = 0; row < inputs_[size_t(segment.input)].rows.count; ++row) {
    for (int i = 0; i < run.width; ++i)
      prefetch_to_write(first + row * out.stride + i * run.spacing * panel_out);
  }
}

void Phase::finish(const Segment& segment, const Run& run, int panel, const Encoded& x, int32_t* sums) const {
  const Slab& slab = segment.slab;
  const Output& out = segment.out;
  const int64_t panel_out = kPanelWidth * size_of(out.dtype), first = slab.first_panel + panel;
  const int64_t last = first + (run.width - 1) * run.spacing;
  Finish f;
  f.sums = sums, f.row_scales = x.scales;
  f.trailer = slab.weights + panel * slab.panel_bytes() + int64_t(slab.quads) * kLine;
  f.panel_step = run.spacing * slab.panel_bytes();
  f.out = static_cast<uint8_t*>(out.data) + first * panel_out;
  f.out_stride = out.stride, f.out_step = run.spacing * panel_out;
  f.rows = inputs_[size_t(segment.input)].rows.count, f.planes = planes_, f.panels = run.width;
  f.last_width = int(std::min<int64_t>(kPanelWidth, slab.oc - last * kPanelWidth));
  f.dtype = out.dtype, f.has_bias = slab.has_bias;
  f.stream = rows_ * out.stride >= plan_.stream_bytes && run.spacing == 1 && f.last_width == kPanelWidth &&
             (uintptr_t(f.out) | uintptr_t(out.stride) | uintptr_t(run.width * panel_out)) % kLine == 0;
  plan_.kernels->finish(f);
}

}  // namespace intelgemm
