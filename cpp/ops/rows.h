// Rows of activations on their way into a multiply.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "base/assert.h"
#include "base/sizes.h"
#include "base/view.h"
#include "kernels/kernels.h"
#include "ops/encoding.h"
#include "runtime/float_mode.h"
#include "runtime/lines.h"

namespace intelgemm {

// The weights of an RMSNorm, or none.
struct Norm {
  std::vector<float> weights;
  float epsilon = 0;

  int size() const { return int(weights.size()); }
  void apply(const Kernels& kernels, const float* x, float* out) const {
    kernels.norm(x, weights.data(), size(), epsilon, out);
  }
};

// The rows of a view, or a selection of them, and what is done to each before it is quantized.
class Rows {
 public:
  // Rows of int8 come with their `scales`.
  explicit Rows(const ConstView& view, const float* scales = nullptr)
      : view_(view), factors_(scales), count_(view.rows) {}

  // activation(gate) * up. Both are float32, in the same rows of memory.
  static Rows gated(const View& gate, const View& up, Gating gating) {
    INTELGEMM_ASSERT(gate.dtype == Dtype::float32 && gate.stride == up.stride && gate.data != up.data);
    Rows rows(gate.read_only());
    rows.up_offset_ = int(up.data - gate.data);
    rows.gating_ = gating;
    rows.kind_ = Kind::gated;
    return rows;
  }

  // RMSNorm of float32 rows. An empty norm leaves them as they are.
  static Rows normed(const View& view, const Norm& norm) {
    INTELGEMM_ASSERT(view.dtype == Dtype::float32 && (norm.size() == 0 || norm.size() == view.columns));
    Rows rows(view.read_only());
    rows.kind_ = norm.size() > 0 ? Kind::normed : Kind::plain;
    rows.factors_ = norm.weights.data();
    rows.norm_epsilon_ = norm.epsilon;
    return rows;
  }

  // Float32 rows, with each column times its factor.
  static Rows scaled(const View& view, const float* factors) {
    Rows rows(view.read_only());
    rows.kind_ = Kind::scaled;
    rows.factors_ = factors;
    return rows;
  }

  // What `quantize_once` has written into each row of `memory`.
  static Rows quantized(View memory, int ic) {
    memory.columns = ic;
    Rows rows(memory.read_only());
    rows.kind_ = Kind::quantized;
    return rows;
  }

  bool are_quantized() const { return kind_ == Kind::quantized; }
  int count() const { return count_; }
  int ic() const { return view_.columns; }
  Dtype dtype() const { return view_.dtype; }
  Rows row_range(int first, int count) const {
    Rows part = *this;
    part.count_ = count;
    if (picks_) {
      part.picks_ += first;
    } else {
      part.view_ = view_.row_range(first, count);
      if (dtype() == Dtype::int8) part.factors_ += first;
    }
    return part;
  }

  // Row i of the result is row picks[i] of these.
  Rows picked(const int32_t* picks, int count) const {
    INTELGEMM_ASSERT(!picks_);
    Rows some = *this;
    some.picks_ = picks;
    some.count_ = count;
    return some;
  }

  // The scale of a row of int8.
  float given_scale(int row) const { return factors_[row_in_view(row)]; }

  // The values of a row. If they have to be computed, they go into `scratch`, a row of floats.
  const uint8_t* values(const Kernels& kernels, int row, float* scratch) const {
    const uint8_t* x = view_.at(row_in_view(row));
    if (!are_computed()) return x;
    const auto* floats = reinterpret_cast<const float*>(x);
    if (kind_ == Kind::scaled) {
      const int columns = ic();
      for (int i = 0; i < columns; ++i) scratch[i] = floats[i] * factors_[i];
    } else if (kind_ == Kind::normed) {
      kernels.norm(floats, factors_, ic(), norm_epsilon_, scratch);
    } else {
      kernels.gate(floats, reinterpret_cast<const float*>(x + up_offset_), ic(), gating_, scratch);
    }
    return reinterpret_cast<const uint8_t*>(scratch);
  }

  Lines first_lines() const { return {view_.data, view_.stride}; }

  // Prefetches what `values` computes from. Those rows come fresh from all the other cores, and a norm's
  // weights from memory. The arithmetic on them is too slow to overlap their misses.
  void prefetch_computed() const {
    constexpr int kMostLines = 192;
    if (!are_computed()) return;
    const int lines = std::min(int(ceil_div(ic(), kLineFloats)), kMostLines / (2 * count_));
    for (int row = 0; row < count_; ++row) {
      const uint8_t* x = view_.at(row_in_view(row));
      const uint8_t* other =
          kind_ == Kind::gated ? x + up_offset_ : reinterpret_cast<const uint8_t*>(factors_);
      for (int line = 0; line < lines; ++line) {
        __builtin_prefetch(x + line * kLine, 0, 2);
        __builtin_prefetch(other + line * kLine, 0, 2);
      }
    }
  }

  // Prefetches a norm's weights or the scales of the columns, which are known before the rows are.
  void prefetch_factors() const {
    if (kind_ == Kind::normed || kind_ == Kind::scaled) prefetch_range(factors_, ic() * kFloatBytes);
  }

 private:
  enum class Kind : uint8_t { plain, gated, normed, scaled, quantized };

  bool are_computed() const { return kind_ != Kind::plain && kind_ != Kind::quantized; }
  int row_in_view(int row) const { return picks_ ? picks_[row] : row; }

  ConstView view_;
  const int32_t* picks_ = nullptr;
  const float* factors_ = nullptr;  // a norm's weights, or the scales of the columns or of the given rows
  int count_;
  float norm_epsilon_ = 0;
  int up_offset_ = 0;  // if gated, the bytes from a row of gate to its row of up
  Kind kind_ = Kind::plain;
  Gating gating_ = {};
};

}  // namespace intelgemm
