// Rows of activations on their way into a multiply.
#pragma once

#include "base/view.h"
#include "kernels/kernels.h"
#include "runtime/lines.h"

namespace intelgemm {

// The values of `activations`. docs/numerics.md has their arithmetic.
enum class Rounding : uint8_t { int8, int8x2, int8_plus };
constexpr int planes_of(Rounding rounding) { return rounding == Rounding::int8x2 ? 2 : 1; }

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
  explicit Rows(const ConstView& view) : view_(view), count_(view.rows) {}
  // Both are float32, in the same rows of memory.
  static Rows gated(const View& gate, const View& up, Gating gating);

  // RMSNorm of float32 rows. An empty norm leaves them as they are.
  static Rows normed(const View& view, const Norm& norm);

  // Rows of int8, each with its scale. For any other view, `scales` is not read.
  static Rows given(const ConstView& view, const float* scales);
  // Float32 rows, with each column times its factor.
  static Rows scaled(const View& view, const float* factors);

  int count() const { return count_; }
  int ic() const { return view_.columns; }
  Dtype dtype() const { return view_.dtype; }
  Rows row_range(int first, int count) const;
  // Row i of the result is row picks[i] of these.
  Rows picked(const int32_t* picks, int count) const;

  float given_scale(int row) const { return factors_[picks_ ? picks_[row] : row]; }
  // The values of a row. If they have to be computed, they go into `scratch`, a row of floats.
  const uint8_t* values(const Kernels& kernels, int row, float* scratch) const;
  Lines first_lines() const { return {view_.data, view_.stride}; }
  // Rows that are computed come fresh from all the other cores, and a norm's weights from memory. The
  // arithmetic on them is too slow to overlap their misses.
  void prefetch_computed() const;
  // A norm's weights or the scales of the columns, which are known before the rows are.
  void prefetch_factors() const;

 private:
  enum class Kind : uint8_t { plain, gated, normed, scaled };

  ConstView view_;
  const int32_t* picks_ = nullptr;
  const float* factors_ = nullptr;  // a norm's weights, or the scales of the columns or of the given rows
  int count_;
  float norm_epsilon_ = 0;
  int up_offset_ = 0;  // if gated, the bytes from a row of gate to its row of up
  Kind kind_ = Kind::plain;
  Gating gating_ = {};
};

// How a matrix wants its rows. Matrices that want the same share them.
struct Encoding {
  FormatId format = kInt8Id;
  bool is_rotated = false;  // see Slab for these two
  const int32_t* order = nullptr;

  bool operator==(const Encoding& other) const {
    return format == other.format && is_rotated == other.is_rotated && order == other.order;
  }
};

// Rows as a family's `dot` reads them. A row's planes follow each other.
struct Encoded {
  uint8_t* x;
  int64_t stride;
  int lines;  // of activations that a row has room for
  RowScale* scales;
  bool is_shared = true;  // other threads read it
  Encoding encoding = {};
};

// An odd number of lines, so that the rows of a tile fall in different cache sets.
inline int64_t encoded_stride(const Kernels& kernels, int64_t ic, FormatId format = kInt8Id,
                              Rounding rounding = {}) {
  const FormatKernels& own = kernels.for_format[format];
  const int size = rounding == Rounding::int8_plus ? own.size_with_outliers : own.encoded_size;
  return (ceil_div(ic, kLine) * size | 1) * kLine;
}

// The start of a thread's weights, fetched bit by bit while it quantizes so that memory is never idle.
struct Warmup {
  uintptr_t address = 0;
  int64_t stream_step = 0;
  int streams = 0;
  int64_t lines_left = 0;  // in each stream

  void fetch(int lines);
};

// `scratch` has room for two rows of floats.
void encode_row(const Kernels& kernels, const Rows& rows, int row, Rounding rounding, float* scratch,
                const Encoded& to, Warmup& warmup);

// The same arithmetic as plain int8: q is [count, ic]. Unless `rotated` is null, each row is first rotated
// there.
void quantize_rows(const Kernels& kernels, const void* x, Dtype dtype, int64_t count, int64_t ic, int8_t* q,
                   float* scales, float* rotated = nullptr);

}  // namespace intelgemm
