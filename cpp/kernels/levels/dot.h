// The multiply of weights that stand for bytes. It has the rows and the sums of the int8 multiply.
//
// Few rows look the bytes up in registers. For many, the int8 multiply itself runs on an expanded block.
#pragma once

#include "formats/levels.h"
#include "kernels/codes.h"
#include "kernels/expanded.h"
#include "kernels/int8/listed.h"
#include "kernels/multiplies.h"
#include "kernels/steps.h"

namespace intelgemm {
namespace {

// As Int8Quads.
template <class V, FormatId Id>
struct LevelQuads {
  static constexpr int kUnitBytes = kTraits[Id].bits * kLine;

  static IG_INLINE typename V::Words read(const uint8_t* panel, unsigned quad, int at) {
    return codes_of<V, Id>(panel + quad / kUnitQuads * kUnitBytes + at, quad % kUnitQuads);
  }
};

// VNNI takes four cycles or more to add to a total. Where the totals are few, the quads take turns on copies.
template <class M, int Rows>
constexpr int kCopies = M::kHasVnni && Rows * kLine / M::V::kBytes <= 4 ? 2 : 1;

// Adds the products of one unit to the totals.
template <class M, FormatId Id, int Rows, class Totals>
IG_INLINE void add_unit(const uint8_t* weights, const uint8_t* x, int64_t x_stride, Totals& totals) {
  using V = typename M::V;
  using Words = typename V::Words;
  constexpr int kParts = kLine / V::kBytes;
  // Without VNNI: a chain's codes are even, and with their halves two quads' products fit an int16 together.
  constexpr bool kHalves = M::kSpills && kTraits[Id].is_chained;
  constexpr int kQuads = kHalves ? 2 : 1;
  unroll<kUnitQuads / kQuads>([&](int index) IG_LAMBDA {
    const int first = index * kQuads;
    Words bytes[kParts][kQuads];
    auto look_up = [&](int part) IG_LAMBDA {
      unroll<kQuads>([&](int i) IG_LAMBDA {
        const uint8_t* const at = weights + part * V::kBytes;
        const auto quad = unsigned(first + i);
        bytes[part][i] = kHalves ? chained_codes<V, Id, 1>(at, quad) : codes_of<V, Id>(at, quad);
      });
    };
    unroll<Rows>([&](int row) IG_LAMBDA {
      Words values[kQuads];
      unroll<kQuads>([&](int i) IG_LAMBDA {
        values[i] = Words{} + load<uint32_t>(x + row * x_stride + (first + i) * kQuadInputs);
      });
      unroll<kParts>([&](int part) IG_LAMBDA {
        if (row == 0) look_up(part);  // as late as can be, to spare registers
        Words& total = totals[index % kCopies<M, Rows>][row][part];
        if constexpr (kHalves) {
          total = M::accumulate_two(total, bytes[part], values);
        } else {
          total = M::accumulate(total, bytes[part][0], values[0]);
        }
      });
    });
  });
}

// Adds the products of one step to the sums.
template <class M, FormatId Id, int Rows>
[[gnu::noinline]] void add_step(const Dot& d, const Step& step, int first_row) {
  using V = typename M::V;
  using Words = typename V::Words;
  constexpr int kParts = kLine / V::kBytes;
  constexpr int kUnitBytes = LevelQuads<V, Id>::kUnitBytes;
  const int64_t x_stride = d.x_stride;
  Lanes lanes = step.lanes_from(first_row);
  const uint8_t* weights = d.weights + step.panel * d.panel_step + step.first * kUnitBytes;
  const uint8_t* x = d.x + first_row * x_stride + step.first * kUnitInputs;
  const uint8_t* const end = x + step.count * kUnitInputs;
  Words totals[kCopies<M, Rows>][Rows][kParts] = {};
  do {
    lanes.fetch_for_a_unit<kTraits[Id].bits>();
    add_unit<M, Id, Rows>(weights, x, x_stride, totals);
    weights = opaque(weights + kUnitBytes);
    x = opaque(x + kUnitInputs);
  } while (x != end);
  int32_t* const sums = sums_of(d, step.panel, 1) + first_row * kSumsStride;
  unroll<Rows * kParts>([&](int i) IG_LAMBDA {
    int32_t* const at = sums + i / kParts * kSumsStride + i % kParts * V::kLanes;
    Words sum = load<Words>(at);
    unroll<kCopies<M, Rows>>([&](int copy) IG_LAMBDA { sum += totals[copy][i / kParts][i % kParts]; });
    store(at, sum);
  });
}

template <class M, FormatId Id>
void stream_levels(const Dot& d) {
  using V = typename M::V;
  if (!d.accumulate) clear_sums(d, 1);
  constexpr int kUnits = kTraits[Id].bits == 4 ? 2 * kStepUnits : kStepUnits;
  // Each tile looks the bytes up again, so the tiles are as tall as the registers allow.
  constexpr int kTallest = M::kHasVnni && V::kBytes == kLine ? 8 : 4;
  for_each_step<kUnits>(d, [&](const Step& step) IG_LAMBDA {
    for (int row = 0; row < d.rows; row += kTallest) {
      specialize<1, 2, 3, 4, 5, 6, 7, 8>(smaller(d.rows - row, kTallest), [&](auto height) IG_LAMBDA {
        if constexpr (height.value <= kTallest) add_step<M, Id, height.value>(d, step, row);
      });
    }
  });
  if (M::kSpills || d.has_outliers) add_listed<M, LevelQuads<V, Id>>(d);
}

template <class V, FormatId Id>
IG_INLINE void expand_levels(const uint8_t* stored, int units, uint8_t* bytes) {
  using Quads = LevelQuads<V, Id>;
  constexpr int kParts = kLine / V::kBytes;
#pragma GCC unroll 1
  for (; units > 0; --units, stored += Quads::kUnitBytes, bytes += kUnitQuads * kInt8QuadBytes) {
    typename V::Words unit[kUnitQuads * kParts];
    unroll<kUnitQuads * kParts>([&](int i) IG_LAMBDA {
      unit[i] = Quads::read(stored, unsigned(i / kParts), i % kParts * V::kBytes);
    });
    unroll<kUnitQuads * kParts>([&](int i) IG_LAMBDA { store(bytes + i * V::kBytes, unit[i]); });
  }
}

template <class V, FormatId Id>
void expand_and_multiply(const Dot& whole, DotKernel* int8) {
  alignas(kLine) uint8_t bytes[kExpandedBytes];
  const int most_tiles =
      kExpandedBytes / (kInt8CutQuads * kInt8QuadBytes) / smaller(whole.panels, kBundlePanels);
  for_each_block(whole, most_tiles * kInt8CutQuads, [&](const Dot& block) IG_LAMBDA {
    const int quads = int(round_up(block.quads, kInt8CutQuads));
    const int panel_bytes = quads * kInt8QuadBytes;
    for (int panel = 0; panel < block.panels; ++panel)
      expand_levels<V, Id>(block.weights + panel * block.panel_step, quads / kUnitQuads,
                           bytes + panel * panel_bytes);
    int8(on_expanded(block, bytes, panel_bytes));
  });
}

// `int8` is the family's own multiply.
template <class M>
IG_INLINE void dot_levels(const Dot& d, DotKernel* int8) {
  specialize_format<kFirstLevelsId, kFormatCount>(d.format->id, [&](auto id) {
    if constexpr (M::kLimits.streamed_rows > 0) {
      if (d.rows <= M::kLimits.streamed_rows) return stream_levels<M, id.value>(d);
    }
    expand_and_multiply<typename M::V, id.value>(d, int8);
  });
}

}  // namespace
}  // namespace intelgemm
