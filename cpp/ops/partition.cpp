#include "ops/partition.h"

namespace intelgemm {

std::vector<std::vector<Box>> describe_shares(const Plan& plan, int64_t mb, int planes, int64_t ic,
                                              int64_t oc, const std::vector<int>& group_ends) {
  struct Placed : Extent {
    int first_panel;
  };
  std::vector<Placed> items;
  const int64_t block = rows_per_block(plan, mb, planes);
  for (int64_t row = 0; row < mb; row += block) {
    const int cost = quad_cost(plan, int(std::min(block, mb - row)), planes);
    for (size_t group = 0; group < group_ends.size(); ++group) {
      const auto [first, last] = panels_of_group(int(ceil_div(oc, kPanelWidth)), group_ends, group);
      if (first < last)
        items.push_back({{0, last - first, int(ceil_div(ic, kQuad)), cost, int(group)}, first});
    }
  }
  lay_out(items);

  const int seats = group_ends.back();
  std::vector<std::vector<Box>> shares(size_t(seats), std::vector<Box>{});
  for (int seat = 0; seat < seats; ++seat) {
    if (!owns_a_share(seat, seats, plan.threads)) continue;
    std::vector<Box>& boxes = shares[size_t(seat)];
    Share(items, plan, group_ends, first_share_from(seat, seats, plan.threads))
        .for_each_run([&](const Run& run) {
          const int64_t first = items[size_t(run.extent)].first_panel + run.panel;
          const Box box{first * kPanelWidth,
                        std::min(oc, (first + int64_t(run.steps) * run.width) * kPanelWidth),
                        run.quad_begin * kQuad, std::min<int64_t>(ic, run.quad_end * kQuad)};
          const bool continues = !boxes.empty() && boxes.back().oc_stop == box.oc_start &&
                                 boxes.back().ic_start == box.ic_start && boxes.back().ic_stop == box.ic_stop;
          continues ? void(boxes.back().oc_stop = box.oc_stop) : boxes.push_back(box);
        });
  }
  return shares;
}

}  // namespace intelgemm
