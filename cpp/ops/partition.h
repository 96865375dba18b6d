// From a plan to each thread's work. Pure arithmetic: no threads, and no memory but its arguments.
//
// All the work of a phase is laid on one line, panel after panel, and cut into equal shares. So a
// share is a contiguous run of bytes whatever the thread count, and at most two of its panels are
// partial. Each node's stretch of the line is cut among that node's threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "ops/plan.h"
#include "runtime/board.h"

namespace intelgemm {

// Panels of one matrix on one node, times one block of rows.
struct Extent {
  int64_t start;  // on the line
  int panels, quads;
  int quad_cost;
  int group;
  int64_t panel_cost() const { return int64_t(quads) * quad_cost; }
  int64_t cost() const { return panels * panel_cost(); }
};

// Kernel calls that advance evenly. Step i covers the quads [quad_begin, quad_end) of `width` panels:
// panel + i * advance, and the ones `spacing` apart after it.
struct Run {
  int extent, panel, steps, advance, width, spacing, quad_begin, quad_end;
  bool continues = false;  // in the next chunk
  int64_t step_cost(const Extent& e) const { return int64_t(width) * (quad_end - quad_begin) * e.quad_cost; }
};

using Range = std::pair<int, int>;

// The panels that a group of seats holds.
inline Range panels_of_group(int panels, const std::vector<int>& group_ends, size_t group) {
  auto bound = [&](int seat) {
    return int((2 * int64_t(panels) * seat + group_ends.back()) / (2 * group_ends.back()));
  };
  return {bound(group ? group_ends[group - 1] : 0), bound(group_ends[group])};
}

inline int row_blocks(const Plan& plan, int64_t rows, int planes) {
  return int(ceil_div(rows, plan.block_rows / planes));
}

// Whole AMX tiles where that leaves no block empty.
inline int64_t rows_per_block(const Plan& plan, int64_t rows, int planes) {
  if (rows * planes <= plan.block_rows) return rows;
  const int64_t even = ceil_div(rows, row_blocks(plan, rows, planes));
  return std::min<int64_t>(round_up(even, kTileRows), plan.block_rows / planes);
}

// What a quad costs for a block of rows.
inline int quad_cost(const Plan& plan, int rows, int planes) {
  return std::max(plan.ridge_rows, rows * planes);
}

// The shares that read a group's panels: its own threads', or all if some group has no thread.
inline Range shares_of_group(int shares, const std::vector<int>& group_ends, int group) {
  Range own{0, shares};
  for (int g = 0, begin = 0; group_ends.size() > 1 && g < int(group_ends.size()); ++g) {
    const int end = first_share_from(group_ends[size_t(g)], group_ends.back(), shares);
    if (end == begin) return {0, shares};
    if (g == group) own = {begin, end};
    begin = end;
  }
  return own;
}

// Item derives from Extent.
template <class Item>
void lay_out(std::vector<Item>& items) {
  auto by_group = [](const Item& a, const Item& b) { return a.group < b.group; };
  if (!std::is_sorted(items.begin(), items.end(), by_group))
    std::stable_sort(items.begin(), items.end(), by_group);
  int64_t start = 0;
  for (Item& item : items) item.start = start, start += item.cost();
}

template <class Item>
class Share {
 public:
  Share(const std::vector<Item>& items, const Plan& plan, const std::vector<int>& group_ends, int share)
      : items_(items), plan_(plan) {
    int group = 0;
    Range peers;
    while ((peers = shares_of_group(plan.threads, group_ends, group)).second <= share) ++group;
    int64_t from = 0, to = position({int(items.size()), 0, 0});
    if (peers != Range(0, plan.threads)) from = group_start(group), to = group_start(group + 1);
    const int index = share - peers.first, parts = peers.second - peers.first;
    begin_ = cut_at(from + (to - from) * index / parts);
    end_ = cut_at(from + (to - from) * (index + 1) / parts);
  }

  // Partial panels come first, so that their sums have met before the phase ends; and of the two the
  // longer, which gives memory more to do while the rows are quantized. Or else all go `by_address`.
  template <class Visit>
  void for_each_run(Visit&& visit, bool by_address = false) const {
    auto partial = [&](const Cut& cut, int from, int to) {
      if (from < to) visit(Run{cut.extent, cut.panel, 1, 0, 1, 0, from, to});
    };
    if (begin_.extent == end_.extent && begin_.panel == end_.panel)
      return partial(end_, begin_.quad, end_.quad);
    const int head = begin_.quad > 0 ? item(begin_.extent).quads - begin_.quad : 0;
    const bool end_first = !by_address && end_.quad > head;
    if (end_first) partial(end_, 0, end_.quad);
    partial(begin_, begin_.quad, begin_.quad + head);
    if (!end_first && !by_address) partial(end_, 0, end_.quad);
    for (int e = begin_.extent; e <= end_.extent && e < int(items_.size()); ++e) {
      const int first = e == begin_.extent ? begin_.panel + (begin_.quad > 0) : 0;
      whole_panels(e, first, e == end_.extent ? end_.panel : item(e).panels, visit);
    }
    if (by_address) partial(end_, 0, end_.quad);
  }

  // The runs cut down to the steps that start in one chunk. Stripes go on where the last chunk stopped.
  //
  // A share of a panel or two has too few steps for that. If it is `divisible`, its chunks end inside
  // panels and follow their addresses, so that the last ones are those that a neighbour has loaded.
  template <class Visit>
  void for_each_run_in(int chunk, int chunks, bool divisible, Visit&& visit) const {
    const int64_t start = position(begin_), length = position(end_) - start;
    int64_t from = chunk_start(length, chunk, chunks), to = chunk_start(length, chunk + 1, chunks);
    if (divisible && plan_.split_ic && length > 0 && length < kFewPanels * item(begin_.extent).panel_cost()) {
      Share part = *this;
      part.begin_ = chunk == 0 ? begin_ : cut_at(start + from);
      part.end_ = chunk + 1 == chunks ? end_ : cut_at(start + to);
      return part.for_each_run(visit, true);
    }
    for_each_run([&](Run run) {
      const int64_t step = run.step_cost(item(run.extent)), cost = step * run.steps;
      auto steps_before = [&](int64_t at) {
        return at <= 0 ? 0 : at >= cost ? run.steps : int(ceil_div(at, step));
      };
      const int first = steps_before(from), last = steps_before(to);
      from -= cost, to -= cost;
      run.continues = last < run.steps;
      run.panel += first * run.advance, run.steps = last - first;
      if (run.steps > 0) visit(run);
    });
  }

 private:
  static constexpr int kFewPanels = 3;

  struct Cut {
    int extent, panel, quad;
  };

  const Extent& item(int index) const { return items_[size_t(index)]; }

  int64_t position(Cut cut) const {
    if (cut.extent == int(items_.size()))
      return items_.empty() ? 0 : items_.back().start + items_.back().cost();
    const Extent& e = item(cut.extent);
    return e.start + (int64_t(cut.panel) * e.quads + cut.quad) * e.quad_cost;
  }

  int64_t group_start(int group) const {
    auto first =
        std::partition_point(items_.begin(), items_.end(), [=](const Item& e) { return e.group < group; });
    return position({int(first - items_.begin()), 0, 0});
  }

  // The nearest place where a share may end.
  Cut cut_at(int64_t at) const {
    auto found = std::partition_point(items_.begin(), items_.end(),
                                      [=](const Item& e) { return e.start + e.cost() <= at; });
    Cut cut{int(found - items_.begin()), 0, 0};
    if (found == items_.end()) return cut;
    const int64_t offset = (at - found->start) / found->quad_cost;
    const int grain = plan_.split_ic ? kTileQuads : found->quads;
    cut.panel = int(offset / found->quads);
    cut.quad = (int(offset % found->quads) + grain / 2) / grain * grain;
    if (cut.quad >= found->quads) cut.quad = 0, ++cut.panel;
    return cut.panel == found->panels ? Cut{cut.extent + 1, 0, 0} : cut;
  }

  template <class Visit>
  void whole_panels(int e, int first, int last, Visit&& visit) const {
    const int quads = item(e).quads, width = plan_.panels;
    auto emit = [&](int steps, int advance, int across, int spacing) {
      if (steps > 0 && across > 0) visit(Run{e, first, steps, advance, across, spacing, 0, quads});
      first += steps * across;
    };
    if (first >= last) return;
    if (plan_.block_quads > 0) {  // neighbours, which fill whole lines of the output
      const int lead = std::min(last - first, (width - first % width) % width);
      emit(1, 0, lead, 1);
      emit((last - first) / width, width, width, 1);
      emit(1, 0, last - first, 1);
    } else {  // stripes, which stay sequential for the hardware prefetcher
      const int length = (last - first) / width;
      emit(length, 1, width, length);
      const int left = last - first;  // a few are better folded one by one
      plan_.fold > 1 && left < kMaxPanels ? emit(left, 1, 1, 0) : emit(1, 0, left, 1);
    }
  }

  const std::vector<Item>& items_;
  const Plan& plan_;
  Cut begin_, end_;
};

struct Box {
  int64_t oc_start, oc_stop, ic_start, ic_stop;
};

// What each of the team's threads reads when a layer of this shape runs the plan.
std::vector<std::vector<Box>> describe_shares(const Plan& plan, int64_t mb, int planes, int64_t ic,
                                              int64_t oc, const std::vector<int>& group_ends);

}  // namespace intelgemm
