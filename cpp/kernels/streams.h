// Multiplies that read more than four streams. An Intel core's prefetcher runs only a few lines ahead in
// each page, so it takes about a dozen pages at once to keep the core's miss queue full.
//
// M is as in dot.h, and adds kStreamedRows: the most rows for which these loops fit its registers.
#pragma once

#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// One panel or four, each cut into parts so that there are `fold` streams in all. A panel's parts add to
// the same sums. Leaves the quads that do not divide among them.
template <class M, int Rows, int Panels, Hint H>
void dot_parts(const Dot& d) {
  using Words = typename M::V::Words;
  constexpr int kVectors = kLine / M::V::kBytes;
  constexpr int kSets = Panels > 1 ? Panels : Rows > 4 ? 2 : smaller(4, M::panels(Rows));
  const int parts = d.fold / Panels;
  const int64_t length = d.quads / parts, step = length * kLine, x_step = length * kQuad;
  const int64_t x_stride = d.x_stride, panel_step = d.panel_step;
  Words totals[Rows][kSets][kVectors] = {};

  auto multiply = [&](int64_t from, int64_t to, int64_t ahead) INTELGEMM_LAMBDA {
    for (int64_t quad = from; quad < to; ++quad) {
      const uint8_t *line = d.weights + quad * kLine, *x = d.x + quad * kQuad;
      const uint8_t* const end = line + parts * step;
      do {
        unroll<kMaxPanels / Panels>([&](auto part) INTELGEMM_LAMBDA {
          Words lines[Panels][kVectors];
          unroll<Panels * kVectors>([&](auto i) INTELGEMM_LAMBDA {
            constexpr int panel = i.value / kVectors, vector = i.value % kVectors;
            if constexpr (vector == 0) prefetch<H>(uintptr_t(line + panel * panel_step) + uintptr_t(ahead));
            lines[panel][vector] = load<Words>(line + panel * panel_step + vector * M::V::kBytes);
          });
          unroll<Rows>([&](auto row) INTELGEMM_LAMBDA {
            const Words values = Words{} + load<uint32_t>(x + row * x_stride);
            unroll<Panels * kVectors>([&](auto i) INTELGEMM_LAMBDA {
              constexpr int panel = i.value / kVectors, vector = i.value % kVectors;
              Words& total = totals[row][(part + panel) % kSets][vector];
              total = M::accumulate(total, lines[panel][vector], values);
            });
          });
          line = opaque(line + step), x = opaque(x + x_step);
        });
      } while (line != end);
    }
  };
  // Near its end, a part prefetches the start of its like in the next Dot.
  const int64_t turn = length - smaller(d.ahead / kLine, length);
  multiply(0, turn, d.ahead);
  multiply(turn, length, d.following ? d.following - turn * kLine : 0);

  unroll<Rows * Panels * kVectors>([&](auto i) INTELGEMM_LAMBDA {
    constexpr int row = i.value / (Panels * kVectors), panel = i.value / kVectors % Panels,
                  vector = i.value % kVectors;
    Words sum = {};
    unroll<kSets / Panels>([&](auto set) INTELGEMM_LAMBDA { sum += totals[row][panel + set][vector]; });
    store(d.sums + row * kSumsStride + panel * kPanelWidth + vector * M::V::kLanes, sum);
  });
}

// More panels than the registers hold sums for. So the activations stay there, and the sums in L1.
template <class M, int Rows, Hint H>
void dot_panels(const Dot& d) {
  using Words = typename M::V::Words;
  const int64_t step = d.panel_step, x_stride = d.x_stride, ahead = d.ahead;
  const int panels = d.panels, quads = d.quads;
  const uint8_t *const weights = d.weights, *const x = d.x;
  int32_t* const first_sums = d.sums;

  auto visit = [&](int quad, auto count, auto is_first) INTELGEMM_LAMBDA {
    Words rows[Rows][count.value];
    unroll<Rows * count.value>([&](auto i) INTELGEMM_LAMBDA {
      constexpr int row = i.value / count.value, offset = i.value % count.value;
      rows[row][offset] = Words{} + load<uint32_t>(x + row * x_stride + (quad + offset) * kQuad);
    });
    const uint8_t* line = weights + int64_t(quad) * kLine;
    auto take = [&](int32_t* sums) INTELGEMM_LAMBDA {
      unroll<kLine / M::V::kBytes>([&](auto part) INTELGEMM_LAMBDA {
        Words lines[count.value];
        unroll<count.value>([&](auto offset) INTELGEMM_LAMBDA {
          if constexpr (part.value == 0) prefetch<H>(uintptr_t(line) + uintptr_t(ahead + offset * kLine));
          lines[offset] = load<Words>(line + offset * kLine + part * M::V::kBytes);
        });
        unroll<Rows>([&](auto row) INTELGEMM_LAMBDA {
          int32_t* const at = sums + row * kSumsStride + part * M::V::kLanes;
          Words total = is_first.value ? Words{} : load<Words>(at);
          unroll<count.value>([&](auto offset) INTELGEMM_LAMBDA {
            total = M::accumulate(total, lines[offset], rows[row][offset]);
          });
          store(at, total);
        });
      });
      line = opaque(line + step);
    };
    int32_t* sums = first_sums;
    int left = panels;
    for (; left >= kMaxPanels; left -= kMaxPanels, sums += Rows * kSumsStride)
      unroll<kMaxPanels>([&](auto panel) INTELGEMM_LAMBDA { take(sums + panel * kPanelWidth); });
#pragma GCC unroll 1
    for (; left > 0; --left, sums += kPanelWidth) take(sums);
  };
  // Lines at a time. Few cost many stores, and many hold up the other streams.
  constexpr int kVisit = M::V::kBytes == kLine && Rows > 2 && Rows <= 6 ? 4 : 2;
  visit(0, Constant<1>{}, Constant<true>{});
  int quad = 1;
  for (; quad + kVisit <= quads; quad += kVisit) visit(quad, Constant<kVisit>{}, Constant<false>{});
  for (; quad < quads; ++quad) visit(quad, Constant<1>{}, Constant<false>{});
}

// Returns how many of the quads it multiplied: none, if the Dot is not one for these loops.
template <class M>
int dot_streams(const Dot& d) {
  int done = 0;
  unroll<M::kStreamedRows>([&](auto i) {
    constexpr int kRows = i.value + 1;
    if (kRows != d.rows) return;
    specialize(d.hint, [&](auto hint) {
      if (d.panels > kMaxPanels) dot_panels<M, kRows, hint.value>(d), done = d.quads;
      specialize<1, kMaxPanels>(d.panels, [&](auto panels) {
        if constexpr (panels.value == 1 || (kRows <= M::kMaxRows && M::panels(kRows) == kMaxPanels)) {
          dot_parts<M, kRows, panels.value, hint.value>(d);
          done = d.quads - d.quads % (d.fold / panels);
        }
      });
    });
  });
  return done;
}

}  // namespace
}  // namespace intelgemm
