// Knobs are what the Python planner decided for one multiply on one team. Calls only look them up.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/board.h"

namespace intelgemm {

// These count each plane as a row.
constexpr int kMaxDecodeRows = 16;  // up to this many, each thread may quantize all of them for itself
constexpr int kMaxSplitRows = 128;  // up to this many in a block, ic may be split
constexpr int kMaxBlockRows = 512;

struct Knobs {
  const Kernels* kernels;  // Python names them, as `isa`
  int threads;             // the shares of the stage
  int chunks;              // of each share
  bool split_ic;           // a share may end inside a panel
  bool share_rows;         // the team quantizes each row once; otherwise each thread does so for itself
  int panels;              // that are multiplied side by side
  int fold;                // the streams into which a lone panel, or a bundle, is cut
  Hint hint;
  int distance;    // of the prefetch, in bytes
  int depth;       // inputs in a block of weights that stays in L1; 0 reads whole panels
  int span;        // inputs of a block of rows that stay in L2 while many panels pass; 0 keeps whole rows
  int block_rows;  // that pass over the weights together
  int ridge_rows;  // below this many rows, memory sets the pace and more rows cost nothing
  int64_t stream_bytes;  // an output this large bypasses the cache

  // Blocks of weights are cut as whole bundles, since a lone panel makes a slow tile for many rows.
  int cut_panels() const { return depth > 0 && split_ic ? std::min(panels, kBundlePanels) : 1; }
  // The panels that pass over a span of the rows, before the next span. Their sums take as much of L2 as it.
  int span_panels() const {
    const int bundles = span / int(sizeof(int32_t)) / kPanelWidth / kBundlePanels;
    return std::max(bundles, 1) * kBundlePanels;
  }
  // For the kernels that have no loop for more.
  void keep_to_four_streams() {
    panels = std::min(panels, kBundlePanels);
    fold = std::min(fold, kBundlePanels);
  }
};

// For the stages between the multiplies, whose work is measured in the bytes that they read.
struct LightKnobs {
  const Kernels* kernels;
  int threads;
  int64_t share_bytes;  // less work than this does not pay for a further thread

  int threads_for(int64_t bytes) const { return int(std::clamp<int64_t>(bytes / share_bytes, 1, threads)); }
};

// The values that a knob may have, with both ends included.
struct Between {
  int64_t lowest;
  int64_t highest;
};

// Calls visit(name, knob, the values that it may have). Python gets its list of knobs from here.
// Tuning files and pickled plans store these names.
template <class Visit>
void for_each_knob(Knobs& knobs, Visit&& visit) {
  visit("threads", knobs.threads, Between{1, kMaxThreads});
  visit("chunks", knobs.chunks, Between{1, kMaxChunks});
  visit("split_ic", knobs.split_ic, std::array{false, true});
  visit("share_rows", knobs.share_rows, std::array{false, true});
  visit("panels", knobs.panels, Between{1, kMaxStreams});
  visit("fold", knobs.fold, std::array{1, 2, 4, 8, 12, kMaxStreams});
  visit("hint", knobs.hint, kHintNames);
  visit("distance", knobs.distance, Between{0, 1 << 20});
  visit("depth", knobs.depth, Between{0, kMaxIc});
  visit("span", knobs.span, Between{0, kMaxIc});
  visit("block_rows", knobs.block_rows, Between{kMaxDecodeRows, kMaxBlockRows});
  visit("ridge_rows", knobs.ridge_rows, Between{1, kMaxBlockRows});
  visit("stream_bytes", knobs.stream_bytes, Between{0, int64_t{1} << 60});
}

// The knobs for every batch size of one shape.
class KnobTable {
 public:
  struct Entry {
    int64_t max_rows;
    Knobs knobs;
  };
  // In rising order of max_rows. The last entry also serves anything larger.
  explicit KnobTable(std::vector<Entry> entries) : entries_(std::move(entries)) {}

  const Knobs& for_rows(int64_t rows) const {
    const Entry* entry = entries_.data();
    while (entry->max_rows < rows && entry != &entries_.back()) ++entry;
    return entry->knobs;
  }

 private:
  std::vector<Entry> entries_;
};

}  // namespace intelgemm
