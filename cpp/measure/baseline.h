// The usual int8 kernel, against which ours is measured: blocks of 32 in mb, ic and oc, handed out
// statically to OpenMP. One region quantizes, one multiplies, and one more reduces if ic is split.
// It has our own quantizer, inner loop and rounding, so that only the design differs.
#pragma once

#include "formats/int8.h"
#include "measure/kernels.h"
#include "ops/matrix.h"
#include "ops/rows.h"
#include "runtime/pages.h"
#include "runtime/team_config.h"

namespace intelgemm {

constexpr int kBlock = 32;

// Equal matrices, one after the other.
class BaselineWeights {
 public:
  // Without `in_panels`, a block of 32 channels is one stream: [oc/32][ic/4][32][4].
  BaselineWeights(int64_t rows, int64_t columns, int64_t matrices, bool panel_layout, bool huge_pages)
      : oc(rows),
        ic(columns),
        count(matrices),
        in_panels(panel_layout),
        panels(int(round_up(oc, kBlock) / kPanelWidth)),
        quads(int(round_up(ic, kBlock) / kQuadInputs)),
        panel_bytes(int64_t(quads + 1) * kLine),
        pages_(size_t(count * panels * panel_bytes), huge_pages) {}

  void set(int64_t index, const int8_t* weights, const float* scale) {
    Matrix packed(kInt8, oc, ic, nullptr, {{1}, {Home()}});
    packed.pack({const_cast<int8_t*>(weights)}, scale);
    const Slab& slab = packed.slabs()[0];
    for (int panel = 0; panel < slab.panels; ++panel) {
      for (int quad = 0; quad <= slab.quads; ++quad) {
        std::memcpy(line(index, panel, quad < slab.quads ? quad : quads),
                    slab.at(panel) + slab.bytes_of(quad), kLine);
      }
    }
  }

  const int64_t oc, ic, count;
  const bool in_panels;
  const int panels, quads;  // padded to blocks of 32
  const int64_t panel_bytes;

  // The line after a panel's last quad holds its scales.
  uint8_t* line(int64_t index, int panel, int quad) const {
    uint8_t* matrix = pages_.data() + index * panels * panel_bytes;
    if (in_panels) return matrix + panel * panel_bytes + int64_t(quad) * kLine;
    return matrix + panel / 2 * 2 * panel_bytes + (2 * int64_t(quad) + panel % 2) * kLine;
  }

  // From a panel's line to the next panel's.
  int64_t panel_step() const { return in_panels ? panel_bytes : kLine; }

 private:
  Pages pages_;
};

class Baseline {
 public:
  // With `balanced` knobs, the threads get our split in the place of blocks.
  Baseline(const BaselineWeights& weights, const Kernels& kernels, const MeasuringKernels& own_kernels,
           OpenMp openmp, int threads, const Knobs* balanced)
      : weights_(weights),
        kernels_(kernels),
        dot_(weights.in_panels ? kernels.for_format[kInt8Id].dot : own_kernels.dot_paired),
        openmp_(openmp),
        threads_(threads),
        items_(size_t(threads)) {
    if (balanced && (!weights.in_panels || balanced->threads > threads))
      throw std::invalid_argument("the baseline cannot run with those knobs");
    if (balanced)
      assign_shares(*balanced);
    else
      assign_blocks();
    std::map<int, std::vector<Item>> parts;
    for (std::vector<Item>& own : items_) {
      for (Item& item : own) {
        if (item.quad_end - item.quad_begin == weights.quads) continue;
        item.slot = slots_++;
        parts[item.panel].push_back(item);
      }
    }
    for (const auto& [panel, items] : parts) reductions_.push_back(items);
  }

  void run(int64_t index, const void* x, Dtype dtype, int mb, void* out) {
    const int64_t ic = weights_.ic, oc = weights_.oc, stride = encoded_stride(kernels_, ic);
    const Rows rows({static_cast<const uint8_t*>(x), ic * size_of(dtype), mb, int(ic), dtype});
    const Encoded encoded{x_.reserve(size_t(mb * stride), false), stride, int(ceil_div(ic, kLine)),
                          reinterpret_cast<RowScale*>(scales_.reserve(size_t(mb) * sizeof(RowScale), false))};
    auto* partials = reinterpret_cast<int32_t*>(
        partials_.reserve(size_t(slots_) * size_t(mb) * kSumsStride * sizeof(int32_t), false));
    auto partial = [&](const Item& item, int row) {
      return partials + (int64_t(item.slot) * mb + row) * kSumsStride;
    };

    auto quantize = [&](int first, int last) {
      Warmup none;
      for (int i = first; i < last; ++i)
        encode_row(kernels_, rows, i, Rounding::int8, nullptr, encoded, none);
    };
    auto finish = [&](const Item& item, int row, int count, const int32_t* sums) {
      const int64_t panel_out = kPanelWidth * size_of(dtype);
      int width = item.panel + (item.width - 1) * item.spacing < ceil_div(oc, kPanelWidth) ? item.width : 1;
      const int64_t last = item.panel + (width - 1) * item.spacing;
      Finish f{};
      f.sums = sums;
      f.row_scales = encoded.scales + row;
      f.trailer = weights_.line(index, item.panel, weights_.quads);
      f.panel_step = item.spacing * weights_.panel_step();
      f.out_stride = oc * size_of(dtype);
      f.out_step = item.spacing * panel_out;
      f.out = static_cast<uint8_t*>(out) + row * f.out_stride + item.panel * panel_out;
      f.rows = count;
      f.planes = 1;
      f.panels = width;
      f.dtype = dtype;
      f.last_width = int(std::min<int64_t>(kPanelWidth, oc - last * kPanelWidth));
      kernels_.for_format[kInt8Id].finish(f);
    };

    if (mb == 1)
      quantize(0, 1);
    else
      for_each_thread([&](int thread) {
        quantize(int(int64_t(mb) * thread / threads_), int(int64_t(mb) * (thread + 1) / threads_));
      });
    for_each_thread([&](int thread) {
      alignas(kLine) int32_t own[kBlock * kSumsStride];
      for (const Item& item : items_[thread]) {
        for (int row = 0; row < mb; row += kBlock) {
          Dot dot{};
          dot.weights = weights_.line(index, item.panel, item.quad_begin);
          dot.panels = item.width;
          dot.panel_step = item.spacing * weights_.panel_step();
          dot.fold = fold_;
          dot.x = encoded.x + row * stride + item.quad_begin * kQuadInputs;
          dot.x_stride = stride;
          dot.x_lines = encoded.lines;
          dot.rows = std::min(kBlock, mb - row);
          dot.first_quad = item.quad_begin;
          dot.quads = item.quad_end - item.quad_begin;
          dot.sums = item.slot < 0 ? own : partial(item, row);
          dot_(dot);
          if (item.slot < 0) finish(item, row, dot.rows, own);
        }
      }
    });
    if (reductions_.empty()) return;
    for_each_thread([&](int thread) {
      for (size_t i = size_t(thread); i < reductions_.size(); i += size_t(threads_)) {
        const std::vector<Item>& parts = reductions_[i];
        auto* total = reinterpret_cast<uint32_t*>(partial(parts[0], 0));
        for (size_t part = 1; part < parts.size(); ++part) {
          const int32_t* sums = partial(parts[part], 0);
          for (int64_t at = 0; at < int64_t(mb) * kSumsStride; at += kSumsStride)
            for (int j = 0; j < parts[0].width * kPanelWidth; ++j) total[at + j] += uint32_t(sums[at + j]);
        }
        finish(parts[0], 0, mb, partial(parts[0], 0));
      }
    });
  }

 private:
  struct Item {
    int panel, width, spacing, quad_begin, quad_end;
    int slot = -1;  // of its partial sums, if it has only part of ic
  };
  // A matrix that is deeper than it is wide has few blocks of oc, so ic is split as well.
  void assign_blocks() {
    const int blocks = weights_.panels / 2, tiles = int(ceil_div(weights_.quads, kInt8CutQuads));
    int splits =
        weights_.ic > weights_.oc ? std::min(std::max<int>(2, ceil_div(threads_, blocks)), tiles) : 1;
    auto bound = [&](int split) { return std::min(weights_.quads, tiles * split / splits * kInt8CutQuads); };
    for (int i = 0; i < blocks * splits; ++i) {
      const size_t thread = size_t(int64_t(i) * threads_ / (blocks * splits));
      items_[thread].push_back({i / splits * 2, 2, 1, bound(i % splits), bound(i % splits + 1)});
    }
  }

  void assign_shares(Knobs knobs) {
    knobs.keep_to_four_streams();
    const std::vector<Workload> matrix = {
        {0, int(ceil_div(weights_.oc, kPanelWidth)), weights_.quads, kInt8CutQuads, 1, 0}};
    fold_ = knobs.fold;
    for (int thread = 0; thread < knobs.threads; ++thread) {
      Share(matrix, knobs, {knobs.threads}, thread).for_each_run([&](const Run& run) {
        for (int step = 0; step < run.steps; ++step) {
          items_[thread].push_back(
              {run.panel + step * run.advance, run.width, run.spacing, run.quad_begin, run.quad_end});
        }
      });
    }
  }

  template <class Body>
  void for_each_thread(Body&& body) const {
    auto region = [&] {
      for (int i = openmp_.thread_number(); i < threads_; i += openmp_.thread_count()) body(i);
    };
    openmp_.parallel(threads_, region);
  }

  const BaselineWeights& weights_;
  const Kernels& kernels_;
  void (*const dot_)(const Dot&);
  const OpenMp openmp_;
  const int threads_;
  int fold_ = 1, slots_ = 0;
  std::vector<std::vector<Item>> items_;       // by thread
  std::vector<std::vector<Item>> reductions_;  // the parts of each split block
  Pages x_, scales_, partials_;
};

}  // namespace intelgemm
