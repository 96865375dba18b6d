#include "schedule/shares.h"

namespace intelgemm {

std::vector<std::vector<Box>> describe_shares(const Knobs& knobs, int64_t mb, int planes, int64_t ic,
                                              int64_t oc, const Format& format,
                                              const std::vector<int>& node_ends) {
  struct Placed : Workload {
    int first_panel;
  };
  std::vector<Placed> items;
  const int64_t block = rows_per_block(knobs, mb, planes);
  for (int64_t row = 0; row < mb; row += block) {
    const int cost = quad_cost(knobs, format, int(std::min(block, mb - row)), planes);
    for (size_t node = 0; node < node_ends.size(); ++node) {
      const auto [first, last] = panels_of_node(int(ceil_div(oc, kPanelWidth)), node_ends, node);
      if (first < last)
        items.push_back(
            {{0, last - first, int(ceil_div(ic, kQuadInputs)), format.cut_quads, cost, int(node)}, first});
    }
  }
  lay_out(items);

  const int seats = node_ends.back();
  std::vector<std::vector<Box>> shares(size_t(seats), std::vector<Box>{});
  for (int seat = 0; seat < seats; ++seat) {
    if (!owns_a_share(seat, seats, knobs.threads)) continue;
    std::vector<Box>& boxes = shares[size_t(seat)];
    Share(items, knobs, node_ends, first_share_from(seat, seats, knobs.threads))
        .for_each_run([&](const Run& run) {
          const int64_t first = items[size_t(run.workload)].first_panel + run.panel;
          const Box box{first * kPanelWidth,
                        std::min(oc, (first + int64_t(run.steps) * run.width) * kPanelWidth),
                        run.quad_begin * kQuadInputs, std::min<int64_t>(ic, run.quad_end * kQuadInputs)};
          const bool continues = !boxes.empty() && boxes.back().oc_stop == box.oc_start &&
                                 boxes.back().ic_start == box.ic_start && boxes.back().ic_stop == box.ic_stop;
          continues ? void(boxes.back().oc_stop = box.oc_stop) : boxes.push_back(box);
        });
  }
  return shares;
}

}  // namespace intelgemm
