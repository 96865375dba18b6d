// Two ways to read more streams than a tile has panels: cut each panel into parts, or take many panels.
// An Intel core's prefetcher runs only a few lines ahead in each page, so it takes about a dozen pages at
// once to keep the core's miss queue full.
#pragma once

#include "kernels/int8/tile.h"

namespace intelgemm {
namespace {

// Cuts a lone panel, or each of a bundle's, into equal parts, so that there are `fold` streams in all.
// The parts are taken `Unroll` at a time. Returns how many quads that covers; a few may be left over.
template <class M, int Rows, int Panels, int Unroll, Hint H>
int dot_parts(const Dot& d) {
  constexpr int kCopies = smaller(Unroll, Rows > 4 ? 2 : panels_in_registers(M::kLimits, Rows));
  const int parts = d.fold / Panels;
  const int64_t length = d.quads / parts;
  const int64_t step = length * kInt8QuadBytes;
  const int64_t x_step = length * kQuadInputs;
  const int64_t x_stride = d.x_stride, panel_step = d.panel_step;
  const uint8_t *const weights = d.weights, *const first_x = d.x;
  Tile<M, Rows, Panels, kCopies> tile(d);

  auto multiply = [&](int64_t from, int64_t to, int64_t ahead) IG_LAMBDA {
    for (int64_t quad = from; quad < to; ++quad) {
      const uint8_t *at = weights + quad * kInt8QuadBytes, *x = first_x + quad * kQuadInputs;
      const uint8_t* const end = at + parts * step;
      do {
        unroll<Unroll>([&](auto part) IG_LAMBDA {
          unroll<Panels>([&](int panel) IG_LAMBDA {
            prefetch<H>(uintptr_t(at + panel * panel_step) + uintptr_t(ahead));
          });
          tile.template add<part.value % kCopies>(at, panel_step, x, x_stride);
          at = opaque(at + step);
          x = opaque(x + x_step);
        });
      } while (Panels * Unroll > 2 && at != end);
    }
  };
  // Near its end, a part prefetches the start of the same part of the next Dot.
  const int64_t turn = d.ahead < 0 ? length : length - smaller(d.ahead / kInt8QuadBytes, length);
  multiply(0, turn, d.ahead);
  multiply(turn, length, d.following ? d.following - turn * kInt8QuadBytes : 0);
  tile.store_sums();
  return int(length) * parts;
}

// For more panels than a tile holds. The activations stay in registers, and the sums in L1.
template <class M, int Rows, Hint H>
void dot_panels(const Dot& d) {
  using Words = typename M::V::Words;
  const int64_t step = d.panel_step, x_stride = d.x_stride, ahead = d.ahead;
  const int panels = d.panels, quads = d.quads;
  const uint8_t *const weights = d.weights, *const x = d.x;
  int32_t* const first_sums = d.sums;

  // Takes `count` quads of every panel.
  auto visit = [&](int quad, auto count, auto is_first) IG_LAMBDA {
    Words rows[Rows][count.value];
    unroll<Rows * count.value>([&](int i) IG_LAMBDA {
      const int row = i / count.value, offset = i % count.value;
      rows[row][offset] = Words{} + load<uint32_t>(x + row * x_stride + (quad + offset) * kQuadInputs);
    });
    const uint8_t* line = weights + int64_t(quad) * kInt8QuadBytes;
    auto take = [&](int32_t* sums) IG_LAMBDA {
      unroll<kInt8QuadBytes / M::V::kBytes>([&](int part) IG_LAMBDA {
        Words lines[count.value];
        unroll<count.value>([&](int offset) IG_LAMBDA {
          if (part == 0) prefetch<H>(uintptr_t(line) + ahead + offset * kInt8QuadBytes);
          lines[offset] = load<Words>(line + offset * kInt8QuadBytes + part * M::V::kBytes);
        });
        unroll<Rows>([&](int row) IG_LAMBDA {
          int32_t* const at = sums + row * kSumsStride + part * M::V::kLanes;
          Words total = is_first.value ? Words{} : load<Words>(at);
          unroll<count.value>(
              [&](int offset) IG_LAMBDA { total = M::accumulate(total, lines[offset], rows[row][offset]); });
          store(at, total);
        });
      });
      line = opaque(line + step);
    };
    int32_t* sums = first_sums;
    int left = panels;
    for (; left >= kBundlePanels; left -= kBundlePanels, sums += Rows * kSumsStride)
      unroll<kBundlePanels>([&](int panel) IG_LAMBDA { take(sums + panel * kPanelWidth); });
#pragma GCC unroll 1
    for (; left > 0; --left, sums += kPanelWidth) take(sums);
  };
  // The quads of each visit to a panel. Too few cost many stores, and too many hold up the other streams.
  constexpr int kVisit = M::V::kBytes == kLine && Rows > 2 && Rows <= 6 ? 4 : 2;
  visit(0, Constant<1>{}, Constant<true>{});
  int quad = 1;
  for (; quad + kVisit <= quads; quad += kVisit) visit(quad, Constant<kVisit>{}, Constant<false>{});
  for (; quad < quads; ++quad) visit(quad, Constant<1>{}, Constant<false>{});
}

// Returns how many of the quads it multiplied: none, if the Dot is not one for these loops.
template <class M>
int dot_streams(const Dot& d) {
  if (d.panels <= kBundlePanels && (d.fold <= d.panels || d.quads < d.fold)) return 0;
  int done = 0;
  unroll<M::kLimits.streamed_rows>([&](auto i) {
    constexpr int kRows = i.value + 1;
    if (kRows != d.rows) return;
    specialize(d.hint, [&](auto hint) {
      constexpr Hint H = hint.value;
      if (d.panels > kBundlePanels) {
        dot_panels<M, kRows, H>(d);
        done = d.quads;
      } else if (d.panels == 1) {
        done = d.fold == 2 ? dot_parts<M, kRows, 1, 2, H>(d) : dot_parts<M, kRows, 1, 4, H>(d);
      } else if constexpr (panels_in_registers(M::kLimits, kRows) == kBundlePanels) {
        if (d.panels == kBundlePanels) done = dot_parts<M, kRows, kBundlePanels, 1, H>(d);
      }
    });
  });
  return done;
}

}  // namespace
}  // namespace intelgemm
