// Multiplies that read more than four streams. An Intel core's prefetcher runs only a few lines ahead in
// each page, so it takes about a dozen pages at once to keep the core's miss queue full.
//
// M is as in dot.h, and adds kStreamedRows: the most rows for which these loops fit its registers.
#pragma once

#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// One panel as `fold` parts, all of which add to the same sums. Leaves the last quads % fold.
template <class M, int Rows, Hint H>
void dot_parts(const Dot& d) {
  using Words = typename M::V::Words;
  constexpr int kParts = kLine / M::V::kBytes, kSets = Rows > 4 ? 2 : smaller(4, M::panels(Rows));
  const int64_t length = d.quads / d.fold, step = length * kLine, x_step = length * kQuad;
  const int64_t x_stride = d.x_stride, span = step * d.fold;
  Words totals[Rows][kSets][kParts] = {};

  auto multiply = [&](int64_t from, int64_t to, int64_t ahead, auto hint) INTELGEMM_LAMBDA {
    for (int64_t quad = from; quad < to; ++quad) {
      const uint8_t *line = d.weights + quad * kLine, *x = d.x + quad * kQuad, *const end = line + span;
      do {
        unroll<kMaxPanels>([&](auto stream) INTELGEMM_LAMBDA {
          prefetch<hint.value>(uintptr_t(line) + uintptr_t(ahead));
          unroll<kParts>([&](auto part) INTELGEMM_LAMBDA {
            const Words weights = load<Words>(line + part * M::V::kBytes);
            unroll<Rows>([&](auto row) INTELGEMM_LAMBDA {
              Words& total = totals[row][stream % kSets][part];
              total = M::accumulate(total, weights, Words{} + load<uint32_t>(x + row * x_stride));
            });
          });
          line = opaque(line + step), x = opaque(x + x_step);
        });
      } while (line != end);
    }
  };
  // Near its end, a part prefetches the start of its successor in the next panel.
  const int64_t turn = length - smaller(d.ahead / kLine, length);
  multiply(0, turn, d.ahead, Constant<H>{});
  multiply(turn, length, d.following ? d.following - turn * kLine : 0, Constant<H>{});

  unroll<Rows * kParts>([&](auto i) INTELGEMM_LAMBDA {
    constexpr int row = i.value / kParts, part = i.value % kParts;
    Words sum = {};
    unroll<kSets>([&](auto set) INTELGEMM_LAMBDA { sum += totals[row][set][part]; });
    store(d.sums + row * kSumsStride + part * M::V::kLanes, sum);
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
  constexpr int kVisit = 2;  // lines at a time. One costs too many stores, and four hold up the other streams
  visit(0, Constant<1>{}, Constant<true>{});
  int quad = 1;
  for (; quad + kVisit <= quads; quad += kVisit) visit(quad, Constant<kVisit>{}, Constant<false>{});
  for (; quad < quads; ++quad) visit(quad, Constant<1>{}, Constant<false>{});
}

template <class M>
void dot_streams(const Dot& d) {
  unroll<M::kStreamedRows>([&](auto i) {
    if (i + 1 != d.rows) return;
    specialize(d.hint, [&](auto hint) {
      (d.panels == 1 ? dot_parts<M, i.value + 1, hint.value> : dot_panels<M, i.value + 1, hint.value>)(d);
    });
  });
}

}  // namespace
}  // namespace intelgemm
