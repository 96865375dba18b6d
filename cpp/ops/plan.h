// What the Python planner decided for one shape and team. Calls only look it up.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/kernels.h"

namespace intelgemm {

// Counted with residuals. Up to here a thread may quantize for itself, and ic may be split.
constexpr int kMaxDecodeRows = 16;
constexpr int kMaxBlockRows = 512;
constexpr int kMaxDistance = 1 << 20;

struct Plan {
  const Kernels* kernels;
  int64_t max_mb;       // the plan serves batches up to this
  int threads, chunks;  // see runtime/board.h
  bool split_ic;        // a share may end inside a panel
  bool share_rows;      // the team quantizes each row once; else each thread does for itself
  int panels;           // multiplied side by side
  int fold;             // streams into which a lone panel, or a group of four, is cut
  Hint hint;
  int distance;          // of the prefetch, in bytes
  int block_quads;       // to a cache block (Python's `depth`); 0 streams whole panels from far-apart stripes
  int block_rows;        // that pass over the weights together
  int ridge_rows;        // below this, memory sets the pace and more rows cost nothing
  int64_t stream_bytes;  // an output this large bypasses the cache

  // For the kernels that have no loop for more.
  void keep_to_four_streams() { panels = std::min(panels, kMaxPanels), fold = std::min(fold, kMaxPanels); }
};

// In rising order of max_mb. The last plan also serves anything larger.
class Plans {
 public:
  explicit Plans(std::vector<Plan> plans) : plans_(std::move(plans)) {}
  const Plan& for_rows(int64_t mb) const {
    const Plan* plan = plans_.data();
    while (plan->max_mb < mb && plan != &plans_.back()) ++plan;
    return *plan;
  }

 private:
  std::vector<Plan> plans_;
};

}  // namespace intelgemm
