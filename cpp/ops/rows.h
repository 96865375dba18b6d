// Rows of activations on their way into a multiply.
#pragma once

#include <array>
#include <cstring>
#include <limits>
#include <utility>

#include "base/view.h"
#include "kernels/kernels.h"
#include "runtime/float_mode.h"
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

constexpr int kPiece = 1024;  // values quantized between two bursts of prefetches

constexpr int kValuesPerLine = 64;  // about as long to quantize as a line takes to arrive

constexpr float kTiniest = 0x1p-110f;  // a little further down, 127 / amax overflows

// In multiples of 127. High bytes then stay within 63, so that no pair of their products saturates.
constexpr float kLargestOutlier = 126;

struct Scaling {
  float scale;
  float factor;  // 0 if the row is to be all zeros
};

// `top` is the magnitude that becomes 127.
inline Scaling scaling_for(float amax, float top) {
  if (!(amax <= std::numeric_limits<float>::max())) return {std::numeric_limits<float>::quiet_NaN(), 0};
  return amax < kTiniest ? Scaling{0, 0} : Scaling{top / 127.0f, 127.0f / top};
}

// Calls take(first value, values, q and its second part) for each piece of the row, and returns its scale.
// With outliers the row is float32, and `reach` is that of the weights' traits.
template <class Take>
inline float quantize_row(const Kernels& kernels, const uint8_t* x, Dtype dtype, int64_t ic, Second second,
                          float reach, Take&& take) {
  const float amax = kernels.amax(x, dtype, ic);
  float top = amax;
  if (second == Second::high) {
    const float mean = kernels.sum_of_magnitudes(reinterpret_cast<const float*>(x), int(ic)) / float(ic);
    top = std::min(amax, std::max(mean * reach, amax / kLargestOutlier));
  }
  const Scaling scaling = scaling_for(amax, top);
  alignas(kLine) int8_t q[2][kPiece];
  if (scaling.factor == 0) std::memset(q, 0, sizeof q);
  for (int64_t at = 0; at < ic; at += kPiece) {
    const int count = int(std::min<int64_t>(kPiece, ic - at));
    if (scaling.factor != 0)
      kernels.quantize(x + at * size_of(dtype), dtype, count, scaling.factor, second, q[0], q[1]);
    take(at, count, q);
  }
  return scaling.scale;
}

// The same for a row that is int8 already, whose second part is zero.
template <class Take>
inline void copy_row(const uint8_t* x, int64_t ic, Second second, Take&& take) {
  alignas(kLine) int8_t q[2][kPiece];
  if (second != Second::nothing) std::memset(q[1], 0, kPiece);
  for (int64_t at = 0; at < ic; at += kPiece) {
    const int count = int(std::min<int64_t>(kPiece, ic - at));
    std::memset(q[0] + (count - 1) / kLine * kLine, 0, kLine);
    std::memcpy(q[0], x + at, size_t(count));
    take(at, count, q);
  }
}

// The row as float32 in `to`, where it may be already.
inline const uint8_t* widened(const Kernels& kernels, const uint8_t* x, Dtype dtype, int ic, bool rotates,
                              float* to) {
  if (x != reinterpret_cast<const uint8_t*>(to)) kernels.widen(x, dtype, ic, to);
  if (rotates) kernels.rotate(to, ic);
  return reinterpret_cast<const uint8_t*>(to);
}

inline const uint8_t* reorder(const uint8_t* x, Dtype dtype, int ic, const int32_t* order, float* scratch) {
  auto* const to = reinterpret_cast<uint8_t*>(scratch);
  auto gather = [&](int size) __attribute__((always_inline)) {
    for (int i = 0; i < ic; ++i) std::memcpy(to + size * i, x + size * order[i], size_t(size));
  };
  if (size_of(dtype) == 4) gather(4);
  if (size_of(dtype) == 2) gather(2);
  if (size_of(dtype) == 1) gather(1);
  return to;
}

inline int64_t scales_bytes(int64_t rows) { return round_up(rows * int64_t(sizeof(RowScale)), kLine); }

// The rows of a view, or a selection of them, and what is done to each before it is quantized.
class Rows {
 public:
  // Rows of int8 come with their `scales`.
  explicit Rows(const ConstView& view, const float* scales = nullptr) : view_(view), count_(view.rows) {
    factors_ = scales;
  }
  // Both are float32, in the same rows of memory.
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

  float given_scale(int row) const { return factors_[picks_ ? picks_[row] : row]; }
  // The values of a row. If they have to be computed, they go into `scratch`, a row of floats.
  const uint8_t* values(const Kernels& kernels, int row, float* scratch) const {
    const uint8_t* x = view_.at(picks_ ? picks_[row] : row);
    const auto* floats = reinterpret_cast<const float*>(x);
    if (kind_ == Kind::scaled) {
      for (int i = 0, count = ic(); i < count; ++i) scratch[i] = floats[i] * factors_[i];
    } else if (kind_ == Kind::normed) {
      kernels.norm(floats, factors_, ic(), norm_epsilon_, scratch);
    } else if (kind_ == Kind::gated) {
      kernels.gate(floats, reinterpret_cast<const float*>(x + up_offset_), ic(), gating_, scratch);
    } else {
      return x;
    }
    return reinterpret_cast<const uint8_t*>(scratch);
  }

  Lines first_lines() const { return {view_.data, view_.stride}; }
  // Rows that are computed come fresh from all the other cores, and a norm's weights from memory. The
  // arithmetic on them is too slow to overlap their misses.
  void prefetch_computed() const {
    constexpr int kMostLines = 192;
    if (kind_ == Kind::plain) return;
    const int lines = std::min(int(ceil_div(ic(), kLineFloats)), kMostLines / (2 * count_));
    for (int row = 0; row < count_; ++row) {
      const uint8_t* x = view_.at(picks_ ? picks_[row] : row);
      const uint8_t* other =
          kind_ == Kind::gated ? x + up_offset_ : reinterpret_cast<const uint8_t*>(factors_);
      for (int line = 0; line < lines; ++line)
        for (const uint8_t* start : {x, other}) __builtin_prefetch(start + line * kLine, 0, 2);
    }
  }

  // A norm's weights or the scales of the columns, which are known before the rows are.
  void prefetch_factors() const {
    if (kind_ == Kind::normed || kind_ == Kind::scaled) prefetch_range(factors_, ic() * kFloatBytes);
  }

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
inline int64_t encoded_stride(const Kernels& kernels, int64_t ic, FormatId id = kInt8Id, Rounding how = {}) {
  const FormatKernels& own = kernels.for_format[id];
  const int size = how == Rounding::int8_plus ? own.size_with_outliers : own.encoded_size;
  return (ceil_div(ic, kLine) * size | 1) * kLine;
}

// The start of a thread's weights, fetched bit by bit while it quantizes so that memory is never idle.
struct Warmup {
  uintptr_t address = 0;
  int64_t stream_step = 0;
  int streams = 0;
  int64_t lines_left = 0;  // in each stream

  void fetch(int lines) {
    for (; lines > 0 && lines_left > 0; lines -= streams, --lines_left, address += kLine) {
      for (int stream = 0; stream < streams; ++stream)
        __builtin_prefetch(reinterpret_cast<const void*>(address + uintptr_t(stream * stream_step)), 0, 2);
    }
  }
};

// `scratch` has room for two rows of floats.
inline void encode_row(const Kernels& kernels, const Rows& rows, int row, Rounding rounding, float* scratch,
                       const Encoded& to, Warmup& warmup) {
  const int planes = planes_of(rounding);
  const Second second_of_one = rounding == Rounding::int8_plus ? Second::high : Second::nothing;
  const Second second = planes == 2 ? Second::residual : second_of_one;
  // Other cores may hold these lines from the last call, and stores would win them back one by one.
  auto prefetch_piece = [&](int64_t at) {
    if (!to.is_shared) return;
    for (int64_t line = at; line < std::min<int64_t>(at + kPiece, rows.ic()); line += kLine) {
      for (int i = 0; i < planes; ++i) prefetch_to_write(to.x + (row * planes + i) * to.stride + line);
    }
  };
  prefetch_piece(0);
  warmup.fetch(kPiece / kValuesPerLine);
  const uint8_t* x = rows.values(kernels, row, scratch);
  if (to.encoding.order)
    x = reorder(x, rows.dtype(), rows.ic(), to.encoding.order, scratch + round_up(rows.ic(), kLineFloats));
  Dtype dtype = rows.dtype();
  if (to.encoding.is_rotated || (second == Second::high && size_of(dtype) == 2)) {
    INTELGEMM_ASSERT(dtype != Dtype::int8);
    x = widened(kernels, x, std::exchange(dtype, Dtype::float32), rows.ic(), to.encoding.is_rotated, scratch);
  }
  const FormatId format = to.encoding.format;
  RowScale result{};
  auto take = [&](int64_t at, int count, auto& q) {
    prefetch_piece(at + kPiece);
    warmup.fetch(count / kValuesPerLine);
    for (int plane = 0; plane < planes; ++plane) {
      uint8_t* out = to.x + (row * planes + plane) * to.stride;
      const int8_t* const high = second == Second::high ? q[1] : nullptr;
      const Encode piece{q[plane], high, int(at), int(round_up(count, kLine)), out, to.lines};
      result.offset[plane] += kernels.for_format[format].encode(piece);
    }
  };
  if (dtype == Dtype::int8) {
    copy_row(x, rows.ic(), second, take);
    result.scale = rows.given_scale(row);
  } else {
    result.scale = quantize_row(kernels, x, dtype, rows.ic(), second, kTraits[format].reach, take);
  }
  to.scales[row] = result;
}

// The same arithmetic as plain int8: q is [count, ic]. Unless `rotated` is null, rows are rotated there.
inline void quantize_rows(const Kernels& kernels, const void* x, Dtype dtype, int64_t count, int64_t ic,
                          int8_t* q, float* scales, float* rotated = nullptr) {
  const DefaultFloatMode mode;
  for (int64_t row = 0; row < count; ++row) {
    const uint8_t* from = static_cast<const uint8_t*>(x) + row * ic * size_of(dtype);
    if (rotated) from = widened(kernels, from, dtype, int(ic), true, rotated);
    auto copy = [&](int64_t at, int values, auto& piece) {
      std::memcpy(q + row * ic + at, piece[0], size_t(values));
    };
    scales[row] = quantize_row(kernels, from, rotated ? Dtype::float32 : dtype, ic, Second::nothing, 0, copy);
  }
}

}  // namespace intelgemm
