// Which experts of a mixture each row goes to: as a router gives it, and sorted by expert.
#pragma once

#include <cstdint>

#include "base/sizes.h"

namespace intelgemm {

// Each row's experts and their weights, as [rows, top_k]. Each place in that table is a *slot*. An id of -1
// is no expert.
struct Routing {
  const int64_t* ids = nullptr;
  const float* weights = nullptr;
  int64_t top_k = 0;

  Routing from_row(int64_t row) const {
    return {.ids = ids + row * top_k, .weights = weights + row * top_k, .top_k = top_k};
  }
};

// A *visit* is a row on its way through a routed expert. This sorts the visits by expert, so that each
// expert's weights are read once. It does not own its lists, so a thread can make one in its own memory.
struct Visits {
  // The consecutive visits of one expert.
  struct OfExpert {
    int expert;
    int first;
    int count;
  };

  int used = 0;     // the experts that have visits
  int tallest = 0;  // the most visits of one expert
  int count = 0;    // all the visits
  // These lie end to end, each with room for an item for every slot.
  OfExpert* experts;  // for each expert in use
  int32_t* rows;      // for each visit
  int32_t* places;    // for each slot, its visit or -1
  float* weights;     // for each slot

  // The memory that the lists need.
  static int64_t bytes(int64_t slots) {
    constexpr int64_t kSlotBytes = sizeof *experts + sizeof *rows + sizeof *places + sizeof *weights;
    return round_up(slots * kSlotBytes, kLine);
  }
  Visits(uint8_t* memory, int64_t slots)
      : experts(reinterpret_cast<OfExpert*>(memory)),
        rows(reinterpret_cast<int32_t*>(experts + slots)),
        places(rows + slots),
        weights(reinterpret_cast<float*>(places + slots)) {}

  // Fills the lists. Experts come in the order of their first visit. `scratch` has room for a number for
  // each of the `expert_count`.
  void sort(const Routing& routing, int row_count, int expert_count, int32_t* scratch);

  int expert_of(int visit) const;

  // Sets the counts for one row with `top_k` different experts, which are the same whichever those are.
  void expect_one_row(int top_k) {
    used = top_k;
    tallest = 1;
    count = top_k;
  }
  // Fills the lists after `expect_one_row`.
  void copy_lists(const Visits& other) const;
};

}  // namespace intelgemm
