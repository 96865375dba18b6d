#include "measure/baseline.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <stdexcept>

#include "formats/int8.h"
#include "ops/matrix.h"
#include "ops/rows.h"
#include "schedule/shares.h"

namespace intelgemm {
namespace {

constexpr int kBlock = 32;
constexpr int kBlockPanels = kBlock / kPanelWidth;

}  // namespace

BaselineWeights::BaselineWeights(int64_t oc, int64_t ic, int64_t count, bool in_panels, bool huge_pages)
    : oc(oc),
      ic(ic),
      count(count),
      in_panels(in_panels),
      panels(int(round_up(oc, kBlock) / kPanelWidth)),
      quads(int(round_up(ic, kBlock) / kQuadInputs)),
      panel_bytes(int64_t(quads + 1) * kLine),
      pages_(size_t(count * panels * panel_bytes), huge_pages) {}

void BaselineWeights::set(int64_t index, const int8_t* weights, const float* scale) {
  const std::vector<int> node_ends = {1};
  const std::vector<Home> homes = {Home()};
  Matrix packed(kInt8, oc, ic, nullptr, {.node_ends = node_ends, .homes = homes});
  packed.pack({.weights = const_cast<int8_t*>(weights)}, scale);
  const Slab& slab = packed.slabs()[0];
  for (int panel = 0; panel < slab.panels; ++panel) {
    for (int quad = 0; quad < slab.quads; ++quad)
      std::memcpy(line(index, panel, quad), slab.at(panel) + slab.bytes_of(quad), kLine);
    std::memcpy(line(index, panel, quads), slab.trailer(panel), kLine);
  }
}

uint8_t* BaselineWeights::line(int64_t index, int panel, int quad) const {
  uint8_t* const matrix = pages_.data() + index * panels * panel_bytes;
  if (in_panels) return matrix + panel * panel_bytes + int64_t(quad) * kLine;
  uint8_t* const block = matrix + panel / kBlockPanels * kBlockPanels * panel_bytes;
  return block + (kBlockPanels * int64_t(quad) + panel % kBlockPanels) * kLine;
}

// The arguments of `run`, and its buffers.
struct Baseline::Call {
  int64_t index;
  Rows rows;
  Dtype dtype;
  int mb;
  uint8_t* out;
  Encoded encoded;
  int32_t* partials;

  int32_t* partial_sums(const Item& item, int row) const {
    return partials + (int64_t(item.slot) * mb + row) * kSumsStride;
  }
};

Baseline::Baseline(const BaselineWeights& weights, const Kernels& kernels,
                   const MeasuringKernels& measuring_kernels, OpenMp openmp, int threads,
                   const Knobs* balanced)
    : weights_(weights),
      kernels_(kernels),
      dot_(weights.in_panels ? kernels.of(Arithmetic::int8).dot : measuring_kernels.dot_paired),
      openmp_(openmp),
      threads_(threads),
      items_(size_t(threads)) {
  if (balanced && (!weights.in_panels || balanced->threads > threads))
    throw std::invalid_argument("the baseline cannot run with those knobs");
  if (balanced) {
    assign_shares(*balanced);
  } else {
    assign_blocks();
  }
  plan_reductions();
}

// A matrix that is deeper than it is wide has few blocks of oc, so ic is split as well.
void Baseline::assign_blocks() {
  const int blocks = weights_.panels / kBlockPanels;
  const int cuts = int(ceil_div(weights_.quads, kInt8CutQuads));
  int splits = 1;
  if (weights_.ic > weights_.oc) splits = std::min(std::max<int>(2, ceil_div(threads_, blocks)), cuts);
  auto first_quad = [&](int split) {
    return std::min(weights_.quads, cuts * split / splits * kInt8CutQuads);
  };
  for (int i = 0; i < blocks * splits; ++i) {
    const size_t thread = size_t(int64_t(i) * threads_ / (blocks * splits));
    items_[thread].push_back({.panel = i / splits * kBlockPanels,
                              .width = kBlockPanels,
                              .spacing = 1,
                              .quad_begin = first_quad(i % splits),
                              .quad_end = first_quad(i % splits + 1)});
  }
}

void Baseline::assign_shares(Knobs knobs) {
  knobs.keep_to_four_streams();
  const std::vector<Workload> matrix = {
      {0, int(ceil_div(weights_.oc, kPanelWidth)), weights_.quads, kInt8CutQuads, 1, 0}};
  fold_ = knobs.fold;
  for (int thread = 0; thread < knobs.threads; ++thread) {
    Share(matrix, knobs, {knobs.threads}, thread).for_each_run([&](const Run& run) {
      for (int step = 0; step < run.steps; ++step) {
        items_[thread].push_back({.panel = run.panel + step * run.advance,
                                  .width = run.width,
                                  .spacing = run.spacing,
                                  .quad_begin = run.quad_begin,
                                  .quad_end = run.quad_end});
      }
    });
  }
}

// Gives a slot to each item that has only part of ic, and gathers the items of each block.
void Baseline::plan_reductions() {
  std::map<int, std::vector<Item>> parts_by_panel;
  for (std::vector<Item>& items : items_) {
    for (Item& item : items) {
      if (item.quad_end - item.quad_begin == weights_.quads) continue;
      item.slot = slots_++;
      parts_by_panel[item.panel].push_back(item);
    }
  }
  for (const auto& [panel, parts] : parts_by_panel) reductions_.push_back(parts);
}

// One parallel region. OpenMP may give it fewer threads than it asks for.
template <class Body>
void Baseline::for_each_thread(Body&& body) const {
  auto region = [&] {
    for (int i = openmp_.thread_number(); i < threads_; i += openmp_.thread_count()) body(i);
  };
  openmp_.parallel(threads_, region);
}

void Baseline::run(int64_t index, const void* x, Dtype dtype, int mb, void* out) {
  const int64_t ic = weights_.ic;
  const int64_t stride = encoded_stride(kernels_, ic);
  const ConstView view{.data = static_cast<const uint8_t*>(x),
                       .stride = ic * size_of(dtype),
                       .rows = mb,
                       .columns = int(ic),
                       .dtype = dtype};
  uint8_t* const encoded = x_.reserve(size_t(mb * stride), false);
  uint8_t* const scales = scales_.reserve(size_t(mb) * sizeof(RowScale), false);
  uint8_t* const partials =
      partials_.reserve(size_t(slots_) * size_t(mb) * kSumsStride * sizeof(int32_t), false);
  const Call call{.index = index,
                  .rows = Rows(view),
                  .dtype = dtype,
                  .mb = mb,
                  .out = static_cast<uint8_t*>(out),
                  .encoded = {.x = encoded,
                              .stride = stride,
                              .lines = int(ceil_div(ic, kLine)),
                              .scales = reinterpret_cast<RowScale*>(scales)},
                  .partials = reinterpret_cast<int32_t*>(partials)};

  if (mb == 1) {
    quantize(call, 0, 1);
  } else {
    for_each_thread([&](int thread) {
      quantize(call, int(int64_t(mb) * thread / threads_), int(int64_t(mb) * (thread + 1) / threads_));
    });
  }
  for_each_thread([&](int thread) {
    for (const Item& item : items_[thread]) multiply(call, item);
  });
  if (reductions_.empty()) return;
  for_each_thread([&](int thread) {
    for (size_t i = size_t(thread); i < reductions_.size(); i += size_t(threads_))
      reduce(call, reductions_[i]);
  });
}

void Baseline::quantize(const Call& call, int first_row, int end_row) const {
  Warmup none;
  for (int row = first_row; row < end_row; ++row)
    encode_row(kernels_, call.rows, row, Rounding::int8, nullptr, call.encoded, none);
}

void Baseline::multiply(const Call& call, const Item& item) const {
  alignas(kLine) int32_t sums[kBlock * kSumsStride];
  const bool has_all_of_ic = item.slot < 0;
  for (int row = 0; row < call.mb; row += kBlock) {
    Dot dot{};
    dot.weights = weights_.line(call.index, item.panel, item.quad_begin);
    dot.panels = item.width;
    dot.panel_step = item.spacing * weights_.panel_step();
    dot.fold = fold_;
    dot.x = call.encoded.x + row * call.encoded.stride + item.quad_begin * kQuadInputs;
    dot.x_stride = call.encoded.stride;
    dot.x_lines = call.encoded.lines;
    dot.rows = std::min(kBlock, call.mb - row);
    dot.first_quad = item.quad_begin;
    dot.quads = item.quad_end - item.quad_begin;
    dot.sums = has_all_of_ic ? sums : call.partial_sums(item, row);
    dot_(dot);
    if (has_all_of_ic) finish(call, item, row, dot.rows, sums);
  }
}

// Adds the later parts' sums to the first's, and finishes those.
void Baseline::reduce(const Call& call, const std::vector<Item>& parts) const {
  const Item& first = parts[0];
  auto* const totals = reinterpret_cast<uint32_t*>(call.partial_sums(first, 0));
  for (size_t part = 1; part < parts.size(); ++part) {
    const int32_t* const sums = call.partial_sums(parts[part], 0);
    for (int64_t at = 0; at < int64_t(call.mb) * kSumsStride; at += kSumsStride)
      for (int i = 0; i < first.width * kPanelWidth; ++i) totals[at + i] += uint32_t(sums[at + i]);
  }
  finish(call, first, 0, call.mb, call.partial_sums(first, 0));
}

void Baseline::finish(const Call& call, const Item& item, int first_row, int rows,
                      const int32_t* sums) const {
  const int64_t oc = weights_.oc;
  const int64_t panel_out_bytes = kPanelWidth * size_of(call.dtype);
  // The last block's second panel may be only padding.
  const bool is_padded = item.panel + (item.width - 1) * item.spacing >= ceil_div(oc, kPanelWidth);
  const int panels = is_padded ? 1 : item.width;
  const int64_t last_panel = item.panel + (panels - 1) * item.spacing;
  Finish f{};
  f.sums = sums;
  f.row_scales = call.encoded.scales + first_row;
  f.trailer = weights_.line(call.index, item.panel, weights_.quads);
  f.panel_step = item.spacing * weights_.panel_step();
  f.out_stride = oc * size_of(call.dtype);
  f.out_step = item.spacing * panel_out_bytes;
  f.out = call.out + first_row * f.out_stride + item.panel * panel_out_bytes;
  f.rows = rows;
  f.planes = 1;
  f.panels = panels;
  f.dtype = call.dtype;
  f.last_width = int(std::min<int64_t>(kPanelWidth, oc - last_panel * kPanelWidth));
  kernels_.of(Arithmetic::int8).finish(f);
}

}  // namespace intelgemm
