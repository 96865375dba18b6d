#include "ops/routing.h"

#include <algorithm>
#include <cstring>

namespace intelgemm {

void Visits::sort(const Routing& routing, int row_count, int expert_count, int32_t* scratch) {
  const int top_k = int(routing.top_k);
  const int slots = row_count * top_k;

  // List the experts in use, and count their visits.
  int32_t* const index_of_expert = scratch;
  std::memset(index_of_expert, 0xFF, size_t(expert_count) * sizeof(int32_t));  // -1 for each
  int in_use = 0;
  for (int slot = 0; slot < slots; ++slot) {
    const int64_t id = routing.ids[slot];
    if (id < 0) continue;
    if (index_of_expert[id] < 0) {
      index_of_expert[id] = in_use;
      experts[in_use] = {.expert = int(id), .first = 0, .count = 0};
      ++in_use;
    }
    ++experts[index_of_expert[id]].count;
  }
  used = in_use;

  // Give each expert its range of visits.
  int32_t* const next_visit_of_expert = scratch;
  tallest = 0;
  count = 0;
  for (int index = 0; index < in_use; ++index) {
    OfExpert& visits = experts[index];
    visits.first = count;
    next_visit_of_expert[visits.expert] = count;
    count += visits.count;
    tallest = std::max(tallest, visits.count);
  }

  // Give each slot its visit.
  for (int slot = 0; slot < slots; ++slot) {
    const int64_t id = routing.ids[slot];
    weights[slot] = routing.weights[slot];
    if (id < 0) {
      places[slot] = -1;
      continue;
    }
    const int visit = next_visit_of_expert[id]++;
    places[slot] = visit;
    rows[visit] = slot / top_k;
  }
}

void Visits::copy_lists(const Visits& other) const {
  std::memcpy(experts, other.experts, size_t(bytes(count)));
}

}  // namespace intelgemm
