// A *visit* is a row on its way through a routed expert. This sorts the visits by expert, so that each
// expert's weights are read once.
#pragma once

#include <cstring>

#include "ops/op.h"

namespace intelgemm {

// It does not own its lists, so a thread can make one in its own memory.
struct Visits {
  // Consecutive visits of one expert.
  struct Run {
    int expert, first, count;
  };

  int used = 0, tallest = 0, count = 0;  // the experts, the most visits of one, and all the visits
  Run* runs;                             // one for each expert in use
  int32_t* rows;                         // of each visit
  int32_t* places;                       // for each of the routing's ids, its visit or -1
  float* weights;                        // for each of those ids

  // For `slots` ids in all.
  static int64_t bytes(int64_t slots) { return round_up(slots * int64_t(sizeof(Run) + 12), kLine); }
  Visits(uint8_t* memory, int64_t slots)
      : runs(reinterpret_cast<Run*>(memory)),
        rows(reinterpret_cast<int32_t*>(runs + slots)),
        places(rows + slots),
        weights(reinterpret_cast<float*>(places + slots)) {}

  // For one row with different experts, whose counts are the same whichever those are.
  void copy(const Visits& other) const { std::memcpy(runs, other.runs, size_t(bytes(count))); }

  // Experts come in the order of their first visit. `scratch` has room for a number for each expert.
  void sort(const Routing& routing, int row_count, int experts, int32_t* scratch) {
    const int top_k = int(routing.top_k), slots = row_count * top_k;
    std::memset(scratch, 0xFF, size_t(experts) * sizeof(int32_t));
    int in_use = 0;
    for (int slot = 0; slot < slots; ++slot) {
      const int64_t id = routing.ids[slot];
      if (id < 0) continue;
      if (scratch[id] < 0) runs[scratch[id] = in_use++] = {int(id), 0, 0};
      ++runs[scratch[id]].count;
    }
    used = in_use;
    tallest = count = 0;
    for (Run* run = runs; run != runs + in_use; ++run) {
      scratch[run->expert] = run->first = count;
      count += run->count;
      tallest = std::max(tallest, run->count);
    }
    for (int slot = 0; slot < slots; ++slot) {
      const int64_t id = routing.ids[slot];
      weights[slot] = routing.weights[slot];
      places[slot] = id < 0 ? -1 : scratch[id]++;
      if (id >= 0) rows[places[slot]] = slot / top_k;
    }
  }
};

}  // namespace intelgemm
