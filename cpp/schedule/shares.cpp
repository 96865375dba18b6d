#include "schedule/shares.h"

namespace intelgemm {
namespace {

struct PlacedWorkload : Workload {
  int first_panel;  // in the whole matrix
};

// Those that a multiply by one matrix has, laid out.
std::vector<PlacedWorkload> workloads_of(const Knobs& knobs, int64_t mb, int planes, int64_t ic, int64_t oc,
                                         const Format& format, const std::vector<int>& node_ends) {
  std::vector<PlacedWorkload> workloads;
  const int64_t block_rows = rows_per_block(knobs, mb, planes);
  for (int64_t row = 0; row < mb; row += block_rows) {
    const int rows = int(std::min(block_rows, mb - row));
    for (size_t node = 0; node < node_ends.size(); ++node) {
      const auto [first, end] = panels_of_node(int(ceil_div(oc, kPanelWidth)), node_ends, node);
      if (first == end) continue;
      const Workload workload{.panels = end - first,
                              .quads = int(ceil_div(ic, kQuadInputs)),
                              .cut_quads = format.cut_quads,
                              .quad_cost = quad_cost(knobs, format, rows, planes),
                              .node = int(node)};
      workloads.push_back({workload, first});
    }
  }
  lay_out(workloads);
  return workloads;
}

// A box that continues the last one is joined to it.
void add_box(std::vector<Box>& boxes, const Box& box) {
  if (!boxes.empty()) {
    Box& last = boxes.back();
    if (last.oc_stop == box.oc_start && last.ic_start == box.ic_start && last.ic_stop == box.ic_stop) {
      last.oc_stop = box.oc_stop;
      return;
    }
  }
  boxes.push_back(box);
}

}  // namespace

std::vector<std::vector<Box>> describe_shares(const Knobs& knobs, int64_t mb, int planes, int64_t ic,
                                              int64_t oc, const Format& format,
                                              const std::vector<int>& node_ends) {
  const std::vector<PlacedWorkload> workloads = workloads_of(knobs, mb, planes, ic, oc, format, node_ends);
  const int seats = node_ends.back();
  std::vector<std::vector<Box>> boxes(seats);
  for (int seat = 0; seat < seats; ++seat) {
    if (!owns_a_share(seat, seats, knobs.threads)) continue;
    const Share share(workloads, knobs, node_ends, first_share_from(seat, seats, knobs.threads));
    share.for_each_run([&](const Run& run) {
      const int64_t first_panel = workloads[run.workload].first_panel + run.panel;
      const int64_t end_panel = first_panel + int64_t(run.steps) * run.width;
      add_box(boxes[seat], {.oc_start = first_panel * kPanelWidth,
                            .oc_stop = std::min(oc, end_panel * kPanelWidth),
                            .ic_start = run.quad_begin * kQuadInputs,
                            .ic_stop = std::min<int64_t>(ic, run.quad_end * kQuadInputs)});
    });
  }
  return boxes;
}

}  // namespace intelgemm
