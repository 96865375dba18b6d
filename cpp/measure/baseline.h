// The usual int8 kernel, against which ours is measured: blocks of 32 in mb, ic and oc, handed out
// statically to OpenMP. One region quantizes, one multiplies, and one more reduces if ic is split.
// It has our own quantizer, inner loop and rounding, so that only the design differs.
#pragma once

#include <cstdint>
#include <vector>

#include "measure/kernels.h"
#include "runtime/pages.h"
#include "runtime/team_config.h"
#include "schedule/knobs.h"

namespace intelgemm {

// Equal matrices, one after the other.
class BaselineWeights {
 public:
  // Without `in_panels`, a block of 32 channels is one stream: [oc/32][ic/4][32][4].
  BaselineWeights(int64_t oc, int64_t ic, int64_t count, bool in_panels, bool huge_pages);

  // Packs one of the matrices.
  void set(int64_t index, const int8_t* weights, const float* scale);
  // The line after a panel's last quad holds its scales.
  uint8_t* line(int64_t index, int panel, int quad) const;
  // From a panel's line to the next panel's.
  int64_t panel_step() const { return in_panels ? panel_bytes : kLine; }

  const int64_t oc, ic, count;
  const bool in_panels;
  const int panels, quads;  // padded to blocks of 32
  const int64_t panel_bytes;

 private:
  Pages pages_;
};

class Baseline {
 public:
  // With `balanced` knobs, the threads get our split in the place of blocks.
  Baseline(const BaselineWeights& weights, const Kernels& kernels, const MeasuringKernels& measuring_kernels,
           OpenMp openmp, int threads, const Knobs* balanced);

  // Multiplies `mb` contiguous rows by one of the matrices. `out` has their dtype.
  void run(int64_t index, const void* x, Dtype dtype, int mb, void* out);

 private:
  // A range of quads of some panels.
  struct Item {
    int panel;
    int width;    // in panels
    int spacing;  // from one of them to the next
    int quad_begin, quad_end;
    int slot = -1;  // of its partial sums, if it has only part of ic
  };
  struct Call;

  void assign_blocks();
  void assign_shares(Knobs knobs);
  void plan_reductions();

  void quantize(const Call& call, int first_row, int end_row) const;
  void multiply(const Call& call, const Item& item) const;
  void reduce(const Call& call, const std::vector<Item>& parts) const;
  void finish(const Call& call, const Item& item, int first_row, int rows, const int32_t* sums) const;

  template <class Body>
  void for_each_thread(Body&& body) const;

  const BaselineWeights& weights_;
  const Kernels& kernels_;
  void (*const dot_)(const Dot&);
  const OpenMp openmp_;
  const int threads_;
  int fold_ = 1;
  int slots_ = 0;
  std::vector<std::vector<Item>> items_;       // by thread
  std::vector<std::vector<Item>> reductions_;  // the parts of each split block
  Pages x_, scales_, partials_;
};

}  // namespace intelgemm
