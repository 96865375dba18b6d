#include "ops/rows.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "runtime/float_mode.h"

namespace intelgemm {
namespace {

constexpr int kPiece = 1024;           // values quantized between two bursts of prefetches
constexpr int kValuesPerLine = 64;     // about as long to quantize as a line takes to arrive
constexpr float kTiniest = 0x1p-110f;  // a little further down, 127 / amax overflows
// In multiples of 127. High bytes then stay within 63, so that no pair of their products saturates.
constexpr float kLargestOutlier = 126;

struct Scaling {
  float scale;
  float factor;  // 0 if the row is to be all zeros
};

// `top` is the magnitude that becomes 127.
Scaling scaling_for(float amax, float top) {
  if (!(amax <= std::numeric_limits<float>::max())) return {std::numeric_limits<float>::quiet_NaN(), 0};
  return amax < kTiniest ? Scaling{0, 0} : Scaling{top / 127.0f, 127.0f / top};
}

// Calls take(first value, values, q and its second part) for each piece of the row, and returns its scale.
// With outliers the row is float32, and `reach` is that of the weights' traits.
template <class Take>
float quantize_row(const Kernels& kernels, const uint8_t* x, Dtype dtype, int64_t ic, Second second,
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
void copy_row(const uint8_t* x, int64_t ic, Second second, Take&& take) {
  alignas(kLine) int8_t q[2][kPiece];
  if (second != Second::nothing) std::memset(q[1], 0, kPiece);
  for (int64_t at = 0; at < ic; at += kPiece) {
    const int count = int(std::min<int64_t>(kPiece, ic - at));
    std::memset(q[0] + (count - 1) / kLine * kLine, 0, kLine);
    std::memcpy(q[0], x + at, size_t(count));
    take(at, count, q);
  }
}

// The row as float32 in `floats`, where it may be already.
const uint8_t* widened(const Kernels& kernels, const uint8_t* x, Dtype dtype, int ic, bool rotates,
                       float* floats) {
  if (x != reinterpret_cast<const uint8_t*>(floats)) kernels.widen(x, dtype, ic, floats);
  if (rotates) kernels.rotate(floats, ic);
  return reinterpret_cast<const uint8_t*>(floats);
}

const uint8_t* reorder(const uint8_t* x, Dtype dtype, int ic, const int32_t* order, float* scratch) {
  auto* const to = reinterpret_cast<uint8_t*>(scratch);
  auto gather = [&](int size) __attribute__((always_inline)) {
    for (int i = 0; i < ic; ++i) std::memcpy(to + size * i, x + size * order[i], size_t(size));
  };
  size_of(dtype) == 4 ? gather(4) : size_of(dtype) == 2 ? gather(2) : gather(1);
  return to;
}

}  // namespace

Rows Rows::gated(const View& gate, const View& up, Gating gating) {
  INTELGEMM_ASSERT(gate.dtype == Dtype::float32 && gate.stride == up.stride && gate.data != up.data);
  Rows rows(gate.read_only());
  rows.up_offset_ = int(up.data - gate.data);
  rows.gating_ = gating;
  rows.kind_ = Kind::gated;
  return rows;
}

Rows Rows::normed(const View& view, const Norm& norm) {
  INTELGEMM_ASSERT(view.dtype == Dtype::float32 && (norm.size() == 0 || norm.size() == view.columns));
  Rows rows(view.read_only());
  rows.kind_ = norm.size() > 0 ? Kind::normed : Kind::plain;
  rows.factors_ = norm.weights.data();
  rows.norm_epsilon_ = norm.epsilon;
  return rows;
}

Rows Rows::scaled(const View& view, const float* factors) {
  Rows rows(view.read_only());
  rows.kind_ = Kind::scaled;
  rows.factors_ = factors;
  return rows;
}

Rows Rows::given(const ConstView& view, const float* scales) {
  Rows rows(view);
  rows.factors_ = scales;
  return rows;
}

Rows Rows::row_range(int first, int count) const {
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

Rows Rows::picked(const int32_t* picks, int count) const {
  INTELGEMM_ASSERT(!picks_);
  Rows some = *this;
  some.picks_ = picks;
  some.count_ = count;
  return some;
}

const uint8_t* Rows::values(const Kernels& kernels, int row, float* scratch) const {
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

void Rows::prefetch_computed() const {
  constexpr int kMostLines = 192;
  if (kind_ == Kind::plain) return;
  const int lines = std::min(int(ceil_div(ic(), kLineFloats)), kMostLines / (2 * count_));
  for (int row = 0; row < count_; ++row) {
    const uint8_t* x = view_.at(picks_ ? picks_[row] : row);
    const uint8_t* other = kind_ == Kind::gated ? x + up_offset_ : reinterpret_cast<const uint8_t*>(factors_);
    for (int line = 0; line < lines; ++line) {
      for (const uint8_t* start : {x, other}) __builtin_prefetch(start + line * kLine, 0, 2);
    }
  }
}

void Rows::prefetch_factors() const {
  if (kind_ == Kind::normed || kind_ == Kind::scaled) prefetch_range(factors_, ic() * int64_t(sizeof(float)));
}

void Warmup::fetch(int lines) {
  for (; lines > 0 && lines_left > 0; lines -= streams, --lines_left, address += kLine) {
    for (int stream = 0; stream < streams; ++stream) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + uintptr_t(stream * stream_step)), 0, 2);
    }
  }
}

void encode_row(const Kernels& kernels, const Rows& rows, int row, Rounding rounding, float* scratch,
                const Encoded& to, Warmup& warmup) {
  const int planes = planes_of(rounding);
  const Second second = planes == 2                  ? Second::residual
                        : rounding == Rounding::int8 ? Second::nothing
                                                     : Second::high;
  // Other cores may hold these lines from the last call, and stores would win them back one by one.
  auto prefetch_piece = [&](int64_t at) {
    if (!to.is_shared) return;
    for (int64_t line = at; line < std::min<int64_t>(at + kPiece, rows.ic()); line += kLine) {
      for (int plane = 0; plane < planes; ++plane)
        prefetch_to_write(to.x + (row * planes + plane) * to.stride + line);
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
  const auto encode = kernels.for_format[to.encoding.format].encode;
  RowScale result{};
  auto take = [&](int64_t at, int count, auto& q) {
    prefetch_piece(at + kPiece);
    warmup.fetch(count / kValuesPerLine);
    for (int plane = 0; plane < planes; ++plane) {
      uint8_t* out = to.x + (row * planes + plane) * to.stride;
      const int8_t* const high = second == Second::high ? q[1] : nullptr;
      result.offset[plane] += encode({q[plane], high, int(at), int(round_up(count, kLine)), out, to.lines});
    }
  };
  if (dtype == Dtype::int8) {
    copy_row(x, rows.ic(), second, take);
    result.scale = rows.given_scale(row);
  } else {
    result.scale =
        quantize_row(kernels, x, dtype, rows.ic(), second, kTraits[to.encoding.format].reach, take);
  }
  to.scales[row] = result;
}

void quantize_rows(const Kernels& kernels, const void* x, Dtype dtype, int64_t count, int64_t ic, int8_t* q,
                   float* scales, float* rotated) {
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
