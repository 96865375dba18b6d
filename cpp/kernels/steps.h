// Reads weights of a few bits as they stream from memory. A *step* is some units of one panel. The sums stay
// in L1 between steps, so one loop serves any number of streams.
#pragma once

#include "formats/units.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// Going from one step to the next costs as much arithmetic as a unit does. A format with small units takes
// more.
constexpr int kStepUnits = 8;

// Memory is fastest if four streams take turns line by line. So while a step is multiplied, its prefetches go
// to four *lanes*: a quarter of a step of each stream, `ahead` bytes on. With fewer streams they are lines of
// its own.
struct Lanes {
  static constexpr int kCount = 4;

  Hint hint = Hint::none;
  uintptr_t address = 0;  // in the first lane
  int64_t lane_step = 0;
  int64_t line_step = 0;  // from one line that a unit prefetches in a lane to the next
  int64_t unit_step = 0;

  // For a unit of at most so many lines.
  template <int Lines>
  IG_INLINE void fetch_for_a_unit() {
    specialize<Hint::l1, Hint::both, Hint::l2>(hint, [&](auto known) IG_LAMBDA {
      unroll<round_up(Lines, kCount)>([&](int i) IG_LAMBDA {
        prefetch<known.value>(address + uintptr_t(i % kCount * lane_step + i / kCount * line_step));
      });
    });
    address += uintptr_t(unit_step);
  }
};

struct Step {
  int panel;
  int first, count;  // of its units
  Lanes lanes;

  // Only the first tile of rows prefetches.
  IG_INLINE Lanes lanes_from(int row) const { return row == 0 ? lanes : Lanes{}; }
};

// Where a panel's sums start, in int32s, if each sum takes `words` of them.
IG_INLINE int32_t* sums_of(const Dot& d, int panel, int words) {
  return d.sums +
         (panel / kBundlePanels * d.rows * kSumsStride + panel % kBundlePanels * kPanelWidth) * words;
}

IG_INLINE void clear_sums(const Dot& d, int words) {
  for (int panel = 0; panel < d.panels; ++panel) {
    int32_t* const sums = sums_of(d, panel, words);
    for (int row = 0; row < d.rows; ++row)
      __builtin_memset(sums + row * kSumsStride * words, 0, size_t(words) * kLine);
  }
}

// Calls visit(step) for each step of each panel. A lone panel is cut into parts, which take turns as panels
// do.
template <int StepUnits, class Visit>
IG_INLINE void for_each_step(const Dot& d, Visit&& visit) {
  const int units = int(ceil_div(d.quads, kUnitQuads));
  const int64_t unit_bytes = d.format->unit_bytes + (d.format->header_bytes >> d.format->header_shift);
  const bool is_folded = d.panels == 1 && d.fold > 1;
  const int length = is_folded ? int(round_up(ceil_div(units, d.fold), kStepUnits)) : units;
  const int step_units = is_folded ? kStepUnits : StepUnits;
  const int streams = is_folded ? int(ceil_div(units, length)) : d.panels;
  const int64_t stream_step = is_folded ? length * unit_bytes : d.panel_step;
  const Hint hint = d.hint == Hint::nta ? Hint::l1 : d.hint;
  for (int start = 0; start < length; start += step_units) {
    const int count = smaller(step_units, length - start);
    int64_t ahead = start * unit_bytes + d.ahead;
    // Near its end, a part prefetches the start of the same part of the next Dot.
    if (is_folded && ahead >= stream_step && d.following) ahead += d.following - stream_step;
    for (int stream = 0; stream < streams; ++stream) {
      const int lane = stream % Lanes::kCount;
      const uintptr_t fetched = uintptr_t(d.weights) + uintptr_t(ahead + stream * stream_step);
      Lanes lanes{.hint = hint,
                  .address = fetched,
                  .lane_step = kLine,
                  .line_step = Lanes::kCount * kLine,
                  .unit_step = unit_bytes};
      if (stream - lane + Lanes::kCount <= streams) {
        lanes.lane_step = stream_step;
        lanes.line_step = kLine;
        lanes.unit_step = unit_bytes / Lanes::kCount;
        lanes.address += uintptr_t(lane * (count * lanes.unit_step - stream_step));
      }
      const int first = is_folded ? stream * length + start : start;
      if (first < units)
        visit(Step{.panel = is_folded ? 0 : stream,
                   .first = first,
                   .count = smaller(count, units - first),
                   .lanes = lanes});
    }
  }
}

// Calls visit(first row, a constant number of rows) until it has covered them all, in powers of two up to
// `Tallest`.
template <int Tallest, class Visit>
IG_INLINE void for_each_tile(int first, int end, Visit&& visit) {
#pragma GCC unroll 1
  for (; end - first >= Tallest; first += Tallest) visit(first, Constant<Tallest>{});
  if constexpr (Tallest > 1) for_each_tile<Tallest / 2>(first, end, visit);
}

// Calls `body` with the format's id as a constant, which is from `First` up to `End`.
template <int First, int End, class Body>
IG_INLINE void specialize_format(FormatId id, Body&& body) {
  if (id == First) return body(Constant<FormatId(First)>{});
  if constexpr (First + 1 < End) specialize_format<First + 1, End>(id, body);
}

}  // namespace
}  // namespace intelgemm
