// From knobs to each thread's share of a multiply. This is pure arithmetic on ranges and costs.
//
// All the work of the stage is laid end to end, panel after panel, and cut into shares of equal cost. So a
// share is consecutive weights whatever the thread count, and at most two of its panels or bundles are
// partial. The panels of each NUMA node are cut among that node's threads.
#pragma once

#include <utility>

#include "schedule/knobs.h"

namespace intelgemm {

// The panels of one matrix on one node, times one block of rows.
struct Workload {
  int64_t start;  // the cost of all the workloads before it
  int panels, quads;
  int cut_quads;  // a panel may be cut at multiples of this
  int quad_cost;
  int node;
  int64_t panel_cost() const { return int64_t(quads) * quad_cost; }
  int64_t cost() const { return panels * panel_cost(); }
};

// A run is a series of kernel calls, its *steps*. Step i covers the quads [quad_begin, quad_end) of `width`
// panels: panel + i * advance, and the ones `spacing` apart after it.
struct Run {
  int workload, panel, steps, advance, width, spacing, quad_begin, quad_end;
  bool continues = false;  // the next chunk has further steps of it
  int64_t step_cost(const Workload& e) const {
    return int64_t(width) * (quad_end - quad_begin) * e.quad_cost;
  }
};

using Range = std::pair<int, int>;

// A node holds panels in proportion to its seats. `number` moves the rounding from matrix to matrix, so that
// the spare panels of many go to all the nodes alike.
inline Range panels_of_node(int panels, const std::vector<int>& node_ends, size_t node, uint32_t number = 0) {
  const int64_t seats = node_ends.back();
  const int64_t rounding = uint32_t(number * 0x9E3779B9u + 0x80000000u) * seats >> 32;  // by the golden ratio
  auto bound = [&](int seat) { return int((int64_t(panels) * seat + rounding) / seats); };
  return {bound(node ? node_ends[node - 1] : 0), bound(node_ends[node])};
}

inline int row_blocks(const Knobs& knobs, int64_t rows, int planes) {
  return int(ceil_div(rows, knobs.block_rows / planes));
}

// Whole AMX tiles where that leaves no block empty.
inline int64_t rows_per_block(const Knobs& knobs, int64_t rows, int planes) {
  if (rows * planes <= knobs.block_rows) return rows;
  const int64_t even = ceil_div(rows, row_blocks(knobs, rows, planes));
  return std::min<int64_t>(round_up(even, kAmxRows), knobs.block_rows / planes);
}

// What a quad costs for a block of rows: its bytes or its arithmetic, whichever takes longer.
constexpr int kCostOfARow = 8;
inline int quad_cost(const Knobs& knobs, const Format& format, int rows, int planes) {
  const int bits = format.unit_bytes >> format.unit_shift >> 3;
  return std::max(knobs.ridge_rows * bits, rows * planes * kCostOfARow);
}

// Every stream starts slowly, so more than four are worth it only if each is about a page long.
inline int fold_for(const Knobs& knobs, const Run& run) {
  constexpr int kShortest = 48;
  return std::min(knobs.fold, std::max((run.quad_end - run.quad_begin) / kShortest * run.width / 4 * 4, 4));
}

// The shares that read a node's panels: its own threads', or all if some node has no thread.
inline Range shares_of_node(int shares, const std::vector<int>& node_ends, int node) {
  Range own{0, shares};
  for (int g = 0, begin = 0; node_ends.size() > 1 && g < int(node_ends.size()); ++g) {
    const int end = first_share_from(node_ends[g], node_ends.back(), shares);
    if (end == begin) return {0, shares};
    if (g == node) own = {begin, end};
    begin = end;
  }
  return own;
}

// The range of costs that is a share's. node_start(i) is the cost of all the work on the nodes before i.
template <class NodeStart>
std::pair<int64_t, int64_t> cost_range(int share, int shares, const std::vector<int>& node_ends,
                                       NodeStart&& node_start) {
  int node = 0;
  Range peers;
  while ((peers = shares_of_node(shares, node_ends, node)).second <= share) ++node;
  const bool is_all = peers == Range(0, shares);
  const auto from = is_all ? 0 : node_start(node), to = node_start(is_all ? int(node_ends.size()) : node + 1);
  const int index = share - peers.first, parts = peers.second - peers.first;
  return {from + (to - from) * index / parts, from + (to - from) * (index + 1) / parts};
}

// Orders the workloads by node, and gives each its start. Items is a list of them.
template <class Items>
void lay_out(Items& items) {
  auto by_node = [](const Workload& a, const Workload& b) { return a.node < b.node; };
  if (!std::is_sorted(begin(items), end(items), by_node)) std::stable_sort(begin(items), end(items), by_node);
  int64_t start = 0;
  for (Workload& item : items) {
    item.start = start;
    start += item.cost();
  }
}

template <class Items>
class Share {
 public:
  Share(const Items& items, const Knobs& knobs, const std::vector<int>& node_ends, int share)
      : items_(items), knobs_(knobs) {
    const auto [from, to] = cost_range(share, knobs.threads, node_ends, [&](int i) { return node_start(i); });
    begin_ = cut_at(from);
    end_ = cut_at(to);
  }

  // Partial panels come first, so that other threads' parts of them are added well before the stage ends.
  // The longer of the two leads, which gives memory more to do while the rows are quantized.
  // With `by_address`, the runs come in the order of their weights instead.
  template <class Visit>
  void for_each_run(Visit&& visit, bool by_address = false) const {
    auto partial = [&](const Cut& cut, int from, int to) {
      if (from < to) visit(Run{cut.workload, cut.panel, 1, 0, width_at(cut), 1, from, to});
    };
    if (begin_.workload == end_.workload && begin_.panel == end_.panel)
      return partial(end_, begin_.quad, end_.quad);
    const int head = begin_.quad > 0 ? item(begin_.workload).quads - begin_.quad : 0;
    const bool end_first = !by_address && end_.quad > head;
    if (end_first) partial(end_, 0, end_.quad);
    partial(begin_, begin_.quad, begin_.quad + head);
    if (!end_first && !by_address) partial(end_, 0, end_.quad);
    for (int e = begin_.workload; e <= end_.workload && e < int(items_.size()); ++e) {
      const int first = e == begin_.workload ? begin_.panel + (begin_.quad > 0 ? width_at(begin_) : 0) : 0;
      whole_panels(e, first, e == end_.workload ? end_.panel : item(e).panels, visit);
    }
    if (by_address) partial(end_, 0, end_.quad);
  }

  // The runs of one chunk: the steps that start in it.
  //
  // A share of a panel or two has too few steps to fill its chunks. If it is `divisible`, its chunks end
  // inside panels and go by address. The last ones are then those that a neighbour has loaded ahead.
  template <class Visit>
  void for_each_run_in(int chunk, int chunks, bool divisible, Visit&& visit) const {
    const int64_t start = position(begin_), length = position(end_) - start;
    int64_t from = chunk_start(length, chunk, chunks), to = chunk_start(length, chunk + 1, chunks);
    if (divisible && knobs_.split_ic && length > 0 &&
        length < kFewPanels * knobs_.cut_panels() * item(begin_.workload).panel_cost()) {
      Share part = *this;
      part.begin_ = chunk == 0 ? begin_ : cut_at(start + from);
      part.end_ = chunk + 1 == chunks ? end_ : cut_at(start + to);
      return part.for_each_run(visit, true);
    }
    for_each_run([&](Run run) {
      const int64_t step = run.step_cost(item(run.workload)), cost = step * run.steps;
      auto steps_before = [&](int64_t at) {
        return at <= 0 ? 0 : at >= cost ? run.steps : int(ceil_div(at, step));
      };
      const int first = steps_before(from), last = steps_before(to);
      from -= cost;
      to -= cost;
      run.continues = last < run.steps;
      run.panel += first * run.advance;
      run.steps = last - first;
      if (run.steps > 0) visit(run);
    });
  }

 private:
  static constexpr int kFewPanels = 3;

  struct Cut {
    int workload, panel, quad;
  };

  const Workload& item(int index) const { return items_[index]; }

  int width_at(Cut cut) const { return std::min(knobs_.cut_panels(), item(cut.workload).panels - cut.panel); }

  int64_t position(Cut cut) const {
    if (cut.workload == int(items_.size()))
      return items_.empty() ? 0 : items_.back().start + items_.back().cost();
    const Workload& e = item(cut.workload);
    return e.start + (int64_t(cut.panel) * e.quads + cut.quad * width_at(cut)) * e.quad_cost;
  }

  int64_t node_start(int node) const {
    auto first = std::partition_point(items_.begin(), items_.end(), [=](auto& e) { return e.node < node; });
    return position({int(first - items_.begin()), 0, 0});
  }

  // The nearest place where a share may end.
  Cut cut_at(int64_t at) const {
    auto found = std::partition_point(items_.begin(), items_.end(),
                                      [=](const Workload& e) { return e.start + e.cost() <= at; });
    Cut cut{int(found - items_.begin()), 0, 0};
    if (found == items_.end()) return cut;
    const int64_t offset = (at - found->start) / found->quad_cost;
    const int grain = knobs_.split_ic ? found->cut_quads : found->quads;
    cut.panel = int(offset / found->quads) / knobs_.cut_panels() * knobs_.cut_panels();
    int quad = int(offset - int64_t(cut.panel) * found->quads) / width_at(cut), below = quad / grain * grain;
    const int above = std::min(below + grain, found->quads);
    cut.quad = quad - below < above - quad ? below : above;
    if (cut.quad == found->quads) cut = {cut.workload, cut.panel + width_at(cut), 0};
    return cut.panel == found->panels ? Cut{cut.workload + 1, 0, 0} : cut;
  }

  template <class Visit>
  void whole_panels(int e, int first, int last, Visit&& visit) const {
    const int quads = item(e).quads, width = knobs_.panels;
    auto emit = [&](int steps, int advance, int across, int spacing) {
      if (steps > 0 && across > 0) visit(Run{e, first, steps, advance, across, spacing, 0, quads});
      first += steps * across;
    };
    if (first >= last) return;
    if (knobs_.depth > 0) {  // a step takes adjacent panels, which fill whole lines of the output
      const int lead = std::min(last - first, (width - first % width) % width);
      emit(1, 0, lead, 1);
      emit((last - first) / width, width, width, 1);
      emit(1, 0, last - first, 1);
    } else {  // a step takes panels that lie far apart, so that the next one continues each of its streams
      const int length = (last - first) / width;
      emit(length, 1, width, length);
      const int left = last - first;  // under a bundle, each is better cut into streams of its own
      if (knobs_.fold > 1 && left < kBundlePanels)
        emit(left, 1, 1, 0);
      else
        emit(1, 0, left, 1);
    }
  }

  const Items& items_;
  const Knobs& knobs_;
  Cut begin_, end_;
};

struct Box {
  int64_t oc_start, oc_stop, ic_start, ic_stop;
};

// What each of the team's threads reads when a layer of this shape runs with these knobs.
inline std::vector<std::vector<Box>> describe_shares(const Knobs& knobs, int64_t mb, int planes, int64_t ic,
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
    std::vector<Box>& boxes = shares[seat];
    Share(items, knobs, node_ends, first_share_from(seat, seats, knobs.threads))
        .for_each_run([&](const Run& run) {
          const int64_t first = items[run.workload].first_panel + run.panel;
          const Box box{first * kPanelWidth,
                        std::min(oc, (first + int64_t(run.steps) * run.width) * kPanelWidth),
                        run.quad_begin * kQuadInputs, std::min<int64_t>(ic, run.quad_end * kQuadInputs)};
          const bool continues = !boxes.empty() && boxes.back().oc_stop == box.oc_start &&
                                 boxes.back().ic_start == box.ic_start && boxes.back().ic_stop == box.ic_stop;
          if (!continues) boxes.push_back(box);
          boxes.back().oc_stop = box.oc_stop;
        });
  }
  return shares;
}

}  // namespace intelgemm
