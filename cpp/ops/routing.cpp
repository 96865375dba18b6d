#include "ops/routing.h"

#include <algorithm>
#include <cstring>

namespace intelgemm {

void Visits::sort(const Routing& routing, int row_count, int expert_count, int32_t* scratch) {
  const int top_k = int(routing.top_k);
  const int slots = row_count * top_k;

  // In locals, or each store would load them again.
  const int64_t* const ids = routing.ids;
  int32_t* const row_of_visit = rows;
  int32_t* const visit_of_slot = places;
  std::copy_n(routing.weights, slots, weights);

  // List the experts in use, and count their visits.
  int32_t* const count_of_expert = scratch;
  std::fill_n(count_of_expert, expert_count, 0);
  used = 0;
  for (int slot = 0; slot < slots; ++slot) {
    const int64_t id = ids[slot];
    if (id < 0) continue;
    const int earlier = count_of_expert[id]++;
    if (earlier == 0) experts[used++].expert = int(id);
  }

  // Give each expert its range of visits.
  int32_t* const next_visit_of_expert = scratch;
  tallest = 0;
  count = 0;
  for (int index = 0; index < used; ++index) {
    OfExpert& visits = experts[index];
    visits.first = count;
    visits.count = count_of_expert[visits.expert];
    next_visit_of_expert[visits.expert] = count;
    count += visits.count;
    tallest = std::max(tallest, visits.count);
  }

  // Give each slot its visit.
  for (int row = 0; row < row_count; ++row) {
    for (int slot = row * top_k; slot < (row + 1) * top_k; ++slot) {
      const int64_t id = ids[slot];
      const int visit = id < 0 ? -1 : next_visit_of_expert[id]++;
      visit_of_slot[slot] = visit;
      if (visit >= 0) row_of_visit[visit] = row;
    }
  }
}

int Visits::expert_of(int visit) const {
  auto ends_before = [visit](const OfExpert& each) { return each.first + each.count <= visit; };
  return std::partition_point(experts, experts + used, ends_before)->expert;
}

void Visits::copy_lists(const Visits& other) const {
  std::memcpy(experts, other.experts, size_t(bytes(count)));
}

}  // namespace intelgemm
