// Completes an int8 multiply with the quads in its rows' lists.
#pragma once

#include "formats/int8.h"
#include "kernels/lists.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// Reads a panel's bytes as they lie. `at` is where a vector starts within a quad.
template <class V, int QuadStep = kInt8QuadBytes>
struct Int8Quads {
  static IG_INLINE typename V::Words read(const uint8_t* panel, unsigned quad, int at) {
    return load<typename V::Words>(panel + quad * QuadStep + at);
  }
};

// Goes through the rows of an int8 multiply, and adds the products of their listed quads to the sums.
template <class M, class Quads, int Panels>
class ListWalker {
  using Words = typename M::V::Words;
  static constexpr int kParts = kInt8QuadBytes / M::V::kBytes, kShift = M::kSpills ? 0 : kHighShift;

 public:
  // `sums` are those of the Dot's first row.
  IG_INLINE ListWalker(const Dot& d, const uint8_t* weights, int32_t* sums, int64_t first_row)
      : weights_(weights),
        panel_step_(d.panel_step),
        x_stride_(d.x_stride),
        sums_stride_(d.sums_stride),
        lines_(d.x_lines),
        first_quad_(d.first_quad),
        end_quad_(d.first_quad + d.quads),
        list_(d.x + first_row * x_stride_ - first_quad_ * kQuadInputs + lines_ * kLine),
        sums_(sums + first_row * sums_stride_) {}

  IG_INLINE void take_rows(int count) {
    for (; count > 0; --count, list_ += x_stride_, sums_ += sums_stride_) {
      const ListPart part(list_, lines_, first_quad_, end_quad_);
      if (part.is_empty()) continue;
      Words totals[Panels * kParts] = {};
      for (const Listed& entry : part) {
        const Words x = Words{} + entry.values;
        const auto index = unsigned(entry.quad - first_quad_);
        unroll<Panels * kParts>([&](int i) IG_LAMBDA {
          const Words quad =
              Quads::read(weights_ + i / kParts * panel_step_, index, i % kParts * M::V::kBytes);
          if constexpr (M::kSpills) {
            totals[i] = M::accumulate(totals[i], quad, x, entry.note);
          } else {
            totals[i] = M::accumulate(totals[i], quad, x);
          }
        });
      }
      unroll<Panels * kParts>([&](int i) IG_LAMBDA {
        store(sums_ + i * M::V::kLanes, load<Words>(sums_ + i * M::V::kLanes) + (totals[i] << kShift));
      });
    }
  }

 private:
  const uint8_t* const weights_;
  const int64_t panel_step_, x_stride_, sums_stride_;
  const int lines_, first_quad_, end_quad_;
  const uint8_t* list_;  // of the next row
  int32_t* sums_;
};

template <class M, class Quads = Int8Quads<typename M::V>>
void add_listed(const Dot& d) {
  for (int first = 0; first < d.panels; first += kBundlePanels) {
    specialize<1, 2, 3, 4>(smaller(d.panels - first, kBundlePanels), [&](auto panels) {
      int32_t* const sums = d.sums + first * kPanelWidth * d.rows;
      ListWalker<M, Quads, panels.value>(d, d.weights + first * d.panel_step, sums, 0).take_rows(d.rows);
    });
  }
}

// A walk would wait for each row's counts, and then for its entries. This asks for those of all at once.
IG_INLINE void prefetch_lists(const Dot& d) {
  const uint8_t* const lists = d.x - d.first_quad * kQuadInputs + d.x_lines * kLine;
  const int end_quad = d.first_quad + d.quads;
  for (int row = 0; row < d.rows; ++row)
    ListPart::prefetch_counts(lists + row * d.x_stride, d.first_quad, end_quad);
  for (int row = 0; row < d.rows; ++row)
    ListPart(lists + row * d.x_stride, d.x_lines, d.first_quad, end_quad).prefetch_entries();
}

// A whole multiply.
template <class M, void (*Dense)(const Dot&)>
void dot_with_lists(const Dot& d) {
  Dense(d);
  if (M::kSpills || d.has_outliers) add_listed<M>(d);
}

}  // namespace
}  // namespace intelgemm
