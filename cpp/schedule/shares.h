// From knobs to each thread's share of a multiply. This is pure arithmetic on ranges and costs.
//
// All the work of the stage is laid end to end, panel after panel, and cut into shares of equal cost. So a
// share is consecutive weights whatever the thread count, and at most two of its panels or bundles are
// partial. The panels of each NUMA node are cut among that node's threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/sizes.h"
#include "formats/format.h"
#include "runtime/board.h"
#include "schedule/knobs.h"
#include "schedule/nodes.h"

namespace intelgemm {

// The panels of one matrix on one node, times one block of rows.
struct Workload {
  int64_t start = 0;  // the cost of all the workloads before it, which `lay_out` sets
  int panels;
  int quads;
  int cut_quads;  // a panel may be cut at multiples of this
  int quad_cost;
  int node;

  int64_t panel_cost() const { return int64_t(quads) * quad_cost; }
  int64_t cost() const { return panels * panel_cost(); }
  int64_t end() const { return start + cost(); }
};

// A run is a series of kernel calls, its *steps*. Step i covers the quads [quad_begin, quad_end) of `width`
// panels: panel + i * advance, and the ones `spacing` apart after it.
struct Run {
  int workload;  // its index
  int panel;
  int steps;
  int advance;
  int width;
  int spacing;
  int quad_begin;
  int quad_end;
  bool continues = false;  // the next chunk has further steps of it

  int quads() const { return quad_end - quad_begin; }
  int64_t step_cost(const Workload& of) const { return int64_t(width) * quads() * of.quad_cost; }
};

// Blocks are about equal, and are whole AMX tiles where that leaves no block empty.
inline int64_t rows_per_block(const Knobs& knobs, int64_t rows, int planes) {
  if (rows * planes <= knobs.block_rows) return rows;
  const int most_rows = knobs.block_rows / planes;
  const int64_t even_rows = ceil_div(rows, ceil_div(rows, most_rows));
  return std::min<int64_t>(round_up(even_rows, kAmxRows), most_rows);
}

constexpr int kCostOfARow = 8;  // as much as weights of 8 bits cost for each of the `ridge_rows`

// What a quad costs for a block of rows: its bytes or its arithmetic, whichever takes longer.
inline int quad_cost(const Knobs& knobs, const Format& format, int rows, int planes) {
  const int quad_bytes = format.unit_bytes >> format.unit_shift;
  const int weight_bits = quad_bytes * 8 / (kPanelWidth * kQuadInputs);
  return std::max(knobs.ridge_rows * weight_bits, rows * planes * kCostOfARow);
}

// The streams into which a run's steps are cut. Every stream starts slowly, so more than four are worth it
// only if each is about a page long.
inline int fold_for(const Knobs& knobs, const Run& run) {
  constexpr int kShortestQuads = 48;
  const int long_streams = run.quads() / kShortestQuads * run.width;
  return std::min(knobs.fold, std::max(long_streams / 4 * 4, 4));
}

// Orders a list of workloads by node, and gives each its start.
template <class Workloads>
void lay_out(Workloads& workloads) {
  auto by_node = [](const Workload& a, const Workload& b) { return a.node < b.node; };
  if (!std::is_sorted(workloads.begin(), workloads.end(), by_node))
    std::stable_sort(workloads.begin(), workloads.end(), by_node);
  int64_t start = 0;
  for (Workload& workload : workloads) {
    workload.start = start;
    start += workload.cost();
  }
}

// One share of a list of workloads that is laid out.
template <class Workloads>
class Share {
 public:
  Share(const Workloads& workloads, const Knobs& knobs, const std::vector<int>& node_ends, int share)
      : workloads_(workloads), knobs_(knobs) {
    const auto [from, to] =
        cost_range(share, knobs.threads, node_ends, [&](int node) { return node_start(node); });
    begin_ = cut_at(from);
    end_ = cut_at(to);
  }

  // Calls visit(run) for each of its runs.
  //
  // Partial panels come first, so that other threads' parts of them are added well before the stage ends.
  // The longer of the two leads, which gives memory more to do while the rows are quantized.
  // With `by_address`, the runs come in the order of their weights instead.
  template <class Visit>
  void for_each_run(Visit&& visit, bool by_address = false) const {
    if (begin_.workload == end_.workload && begin_.panel == end_.panel)
      return visit_partial(end_, begin_.quad, end_.quad, visit);

    // The *head* is the rest of the panel in which it begins, and the *tail* the start of its last one.
    const bool has_head = begin_.quad > 0;
    const int head_quads = has_head ? workload(begin_.workload).quads - begin_.quad : 0;
    const bool tail_leads = !by_address && end_.quad > head_quads;
    if (tail_leads) visit_partial(end_, 0, end_.quad, visit);
    visit_partial(begin_, begin_.quad, begin_.quad + head_quads, visit);
    if (!tail_leads && !by_address) visit_partial(end_, 0, end_.quad, visit);

    int first_panel = has_head ? begin_.panel + width_at(begin_) : begin_.panel;
    for (int index = begin_.workload; index <= end_.workload && index < int(workloads_.size()); ++index) {
      const int end_panel = index == end_.workload ? end_.panel : workload(index).panels;
      visit_whole_panels(index, first_panel, end_panel, visit);
      first_panel = 0;
    }
    if (by_address) visit_partial(end_, 0, end_.quad, visit);
  }

  // The same for the runs of one chunk: the steps that start in it.
  //
  // A share of a panel or two has too few steps to fill its chunks. The caller's share is then cut
  // inside panels, by address, so that its last chunks are those that a neighbour has loaded ahead.
  template <class Visit>
  void for_each_run_in(int chunk, int chunks, bool is_callers, Visit&& visit) const {
    const int64_t start = cost_before(begin_);
    const int64_t length = cost_before(end_) - start;
    // The chunk's costs, counted from the start of the run at hand.
    int64_t from = chunk_start(length, chunk, chunks);
    int64_t to = chunk_start(length, chunk + 1, chunks);
    if (is_callers && knobs_.split_ic && has_few_panels(length)) {
      Share part = *this;
      if (chunk > 0) part.begin_ = cut_at(start + from);
      if (chunk + 1 < chunks) part.end_ = cut_at(start + to);
      return part.for_each_run(visit, /*by_address=*/true);
    }
    for_each_run([&](Run run) {
      const int64_t step_cost = run.step_cost(workload(run.workload));
      const int64_t run_cost = step_cost * run.steps;
      auto steps_before = [&](int64_t cost) {
        if (cost <= 0) return 0;
        return cost >= run_cost ? run.steps : int(ceil_div(cost, step_cost));
      };
      const int first_step = steps_before(from);
      const int end_step = steps_before(to);
      from -= run_cost;
      to -= run_cost;
      run.continues = end_step < run.steps;
      run.panel += first_step * run.advance;
      run.steps = end_step - first_step;
      if (run.steps > 0) visit(run);
    });
  }

 private:
  // A place where a share may end: before this quad, of the panels that are cut together from `panel` on.
  struct Cut {
    int workload = 0;
    int panel = 0;
    int quad = 0;
  };

  const Workload& workload(int index) const { return workloads_[index]; }

  // The panels that are cut together there.
  int width_at(Cut cut) const {
    return std::min(knobs_.cut_panels(), workload(cut.workload).panels - cut.panel);
  }

  bool has_few_panels(int64_t cost) const {
    constexpr int kFewPanels = 3;
    return cost > 0 && cost < kFewPanels * knobs_.cut_panels() * workload(begin_.workload).panel_cost();
  }

  int64_t cost_before(Cut cut) const {
    if (cut.workload == int(workloads_.size())) return workloads_.empty() ? 0 : workloads_.back().end();
    const Workload& work = workload(cut.workload);
    return work.start + (int64_t(cut.panel) * work.quads + cut.quad * width_at(cut)) * work.quad_cost;
  }

  int64_t node_start(int node) const {
    const auto first = std::partition_point(workloads_.begin(), workloads_.end(),
                                            [=](const Workload& work) { return work.node < node; });
    return cost_before({.workload = int(first - workloads_.begin())});
  }

  // The cut that is nearest to a cost.
  Cut cut_at(int64_t cost) const {
    const auto found = std::partition_point(workloads_.begin(), workloads_.end(),
                                            [=](const Workload& work) { return work.end() <= cost; });
    Cut cut{.workload = int(found - workloads_.begin())};
    if (found == workloads_.end()) return cut;

    const Workload& work = *found;
    const int64_t quads_before = (cost - work.start) / work.quad_cost;
    cut.panel = int(quads_before / work.quads) / knobs_.cut_panels() * knobs_.cut_panels();
    const int quad = int(quads_before - int64_t(cut.panel) * work.quads) / width_at(cut);
    const int grain = knobs_.split_ic ? work.cut_quads : work.quads;
    const int below = quad / grain * grain;
    const int above = std::min(below + grain, work.quads);
    cut.quad = quad - below < above - quad ? below : above;

    // The end of a panel is the start of the next one, and likewise for a workload.
    if (cut.quad == work.quads) cut = {.workload = cut.workload, .panel = cut.panel + width_at(cut)};
    if (cut.panel == work.panels) return {.workload = cut.workload + 1};
    return cut;
  }

  template <class Visit>
  void visit_partial(const Cut& cut, int quad_begin, int quad_end, Visit&& visit) const {
    if (quad_begin >= quad_end) return;
    visit(Run{.workload = cut.workload,
              .panel = cut.panel,
              .steps = 1,
              .advance = 0,
              .width = width_at(cut),
              .spacing = 1,
              .quad_begin = quad_begin,
              .quad_end = quad_end});
  }

  template <class Visit>
  void visit_whole_panels(int index, int first_panel, int end_panel, Visit&& visit) const {
    struct Shape {
      int steps = 1;
      int advance = 0;
      int width;
      int spacing = 1;
    };
    const int quads = workload(index).quads;
    const int width = knobs_.panels;
    int panel = first_panel;
    auto left = [&] { return end_panel - panel; };
    auto visit_next = [&](Shape shape) {
      if (shape.steps > 0 && shape.width > 0) {
        visit(Run{.workload = index,
                  .panel = panel,
                  .steps = shape.steps,
                  .advance = shape.advance,
                  .width = shape.width,
                  .spacing = shape.spacing,
                  .quad_begin = 0,
                  .quad_end = quads});
      }
      panel += shape.steps * shape.width;
    };
    if (left() <= 0) return;

    if (knobs_.depth > 0) {
      // A step takes adjacent panels from a multiple of the width on, which fill whole lines of the output.
      const int unaligned = std::min(left(), (width - panel % width) % width);
      visit_next({.width = unaligned});
      visit_next({.steps = left() / width, .advance = width, .width = width});
      visit_next({.width = left()});
      return;
    }
    // A step takes panels that lie far apart, so that the next one continues each of its streams.
    const int steps = left() / width;
    visit_next({.steps = steps, .advance = 1, .width = width, .spacing = steps});
    if (knobs_.fold > 1 && left() < kBundlePanels) {
      // Each of so few is better cut into streams of its own.
      visit_next({.steps = left(), .advance = 1, .width = 1});
    } else {
      visit_next({.width = left()});
    }
  }

  const Workloads& workloads_;
  const Knobs& knobs_;
  Cut begin_;
  Cut end_;
};

// A rectangle of a matrix.
struct Box {
  int64_t oc_start;
  int64_t oc_stop;
  int64_t ic_start;
  int64_t ic_stop;
};

// What each of the team's threads reads when a layer of this shape runs with these knobs.
std::vector<std::vector<Box>> describe_shares(const Knobs& knobs, int64_t mb, int planes, int64_t ic,
                                              int64_t oc, const Format& format,
                                              const std::vector<int>& node_ends);

}  // namespace intelgemm
