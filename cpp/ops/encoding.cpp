#include "ops/encoding.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <limits>

#include "base/assert.h"
#include "ops/rows.h"
#include "runtime/float_mode.h"
#include "runtime/lines.h"

namespace intelgemm {
namespace {

constexpr int kPieceValues = 1024;     // that are quantized between two bursts of prefetches
constexpr int kValuesPerLine = 64;     // about as long to quantize as a line takes to arrive
constexpr float kTiniest = 0x1p-110f;  // a little further down, 127 / amax overflows
// In multiples of 127. High bytes then stay within 63, so that no pair of their products saturates.
constexpr float kLargestOutlier = 126;

// Some quantized values of a row, and their residuals or high bytes.
using Piece = int8_t[2][kPieceValues];

struct Scaling {
  float scale;
  float factor;  // 0 if the row is to be all zeros
};

// `top` is the magnitude that becomes 127.
Scaling scaling_for(float amax, float top) {
  const bool is_finite = amax <= std::numeric_limits<float>::max();
  if (!is_finite) return {.scale = std::numeric_limits<float>::quiet_NaN(), .factor = 0};
  if (amax < kTiniest) return {.scale = 0, .factor = 0};
  return {.scale = top / 127.0f, .factor = 127.0f / top};
}

Second second_for(Rounding rounding) {
  if (rounding == Rounding::int8x2) return Second::residual;
  return rounding == Rounding::int8_plus ? Second::high : Second::nothing;
}

// Calls take(first value, count, piece) for each piece of the row, and returns its scale.
// With outliers the row is float32, and `reach` is that of its encoding.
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
  alignas(kLine) Piece piece;
  if (scaling.factor == 0) std::memset(piece, 0, sizeof piece);
  for (int64_t first = 0; first < ic; first += kPieceValues) {
    const int count = int(std::min<int64_t>(kPieceValues, ic - first));
    if (scaling.factor != 0)
      kernels.quantize(x + first * size_of(dtype), dtype, count, scaling.factor, second, piece[0], piece[1]);
    take(first, count, piece);
  }
  return scaling.scale;
}

// The same for a row that is int8 already, whose second part is zero.
template <class Take>
inline void copy_row(const uint8_t* x, int64_t ic, Second second, Take&& take) {
  alignas(kLine) Piece piece;
  if (second != Second::nothing) std::memset(piece[1], 0, kPieceValues);
  for (int64_t first = 0; first < ic; first += kPieceValues) {
    const int count = int(std::min<int64_t>(kPieceValues, ic - first));
    std::memset(piece[0] + (count - 1) / kLine * kLine, 0, kLine);  // pads the last line
    std::memcpy(piece[0], x + first, size_t(count));
    take(first, count, piece);
  }
}

// Returns the row as float32 in `to`, where it may be already.
const uint8_t* widened(const Kernels& kernels, const uint8_t* x, Dtype dtype, int ic, bool rotates,
                       float* to) {
  if (x != reinterpret_cast<const uint8_t*>(to)) kernels.widen(x, dtype, ic, to);
  if (rotates) kernels.rotate(to, ic);
  return reinterpret_cast<const uint8_t*>(to);
}

void scale_inputs(float* __restrict x, const float* __restrict factors, int ic) {
  for (int i = 0; i < ic; ++i) x[i] *= factors[i];
}

template <int ValueBytes>
void gather(const uint8_t* x, int ic, const int32_t* order, uint8_t* to) {
  for (int i = 0; i < ic; ++i) std::memcpy(to + ValueBytes * i, x + ValueBytes * order[i], ValueBytes);
}

// Returns the row in `scratch`, with value i taken from order[i].
const uint8_t* reordered(const uint8_t* x, Dtype dtype, int ic, const int32_t* order, float* scratch) {
  auto* const to = reinterpret_cast<uint8_t*>(scratch);
  if (size_of(dtype) == 4) gather<4>(x, ic, order, to);
  if (size_of(dtype) == 2) gather<2>(x, ic, order, to);
  if (size_of(dtype) == 1) gather<1>(x, ic, order, to);
  return to;
}

// A row that `quantize_once` has written.
struct QuantizedRow {
  alignas(kLine) float scale;
  alignas(kLine) Piece pieces[kMaxIc / kPieceValues + 1];  // only as many as it needs
};

// Computes a row, brings it to the form that the encoding wants, and goes on as `quantize_row`.
template <class Take>
inline float take_pieces(const Kernels& kernels, const Rows& rows, int row, Second second,
                         const Encoding& encoding, float* scratch, Take&& take) {
  const int ic = rows.ic();
  const uint8_t* x = rows.values(kernels, row, scratch);
  if (rows.are_quantized()) {
    const auto& stored = *reinterpret_cast<const QuantizedRow*>(x);
    if (row + 1 < rows.count())
      prefetch_range(rows.values(kernels, row + 1, scratch), quantized_row_bytes(ic));
    for (int first = 0; first < ic; first += kPieceValues)
      take(first, std::min(kPieceValues, ic - first), stored.pieces[first / kPieceValues]);
    return stored.scale;
  }
  Dtype dtype = rows.dtype();
  if (encoding.order) x = reordered(x, dtype, ic, encoding.order, scratch + round_up(ic, kLineFloats));
  if (dtype == Dtype::int8) {
    INTELGEMM_ASSERT(!encoding.factors && !encoding.is_rotated);
    copy_row(x, ic, second, take);
    return rows.given_scale(row);
  }
  if (encoding.factors) {
    x = widened(kernels, x, dtype, ic, /*rotates=*/false, scratch);
    dtype = Dtype::float32;
    scale_inputs(scratch, encoding.factors, ic);
  }
  const bool needs_float32 = encoding.is_rotated || (second == Second::high && size_of(dtype) == 2);
  if (needs_float32) {
    x = widened(kernels, x, dtype, ic, encoding.is_rotated, scratch);
    dtype = Dtype::float32;
  }
  return quantize_row(kernels, x, dtype, ic, second, encoding.reach(), take);
}

}  // namespace

int64_t quantized_row_bytes(int64_t ic) {
  return int64_t(offsetof(QuantizedRow, pieces)) + ceil_div(ic, kPieceValues) * int64_t(sizeof(Piece));
}

void quantize_once(const Kernels& kernels, const Rows& row, Rounding rounding, const Encoding& encoding,
                   float* scratch, uint8_t* to) {
  const Second second = second_for(rounding);
  auto& stored = *reinterpret_cast<QuantizedRow*>(to);
  auto keep_piece = [&](int64_t first, int count, const Piece& piece) {
    for (int part = 0; part < (second == Second::nothing ? 1 : 2); ++part)
      std::memcpy(stored.pieces[first / kPieceValues][part], piece[part], size_t(round_up(count, kLine)));
  };
  row.prefetch_computed();
  stored.scale = take_pieces(kernels, row, 0, second, encoding, scratch, keep_piece);
}

void encode_row(const Kernels& kernels, const Rows& rows, int row, Rounding rounding, float* scratch,
                const Encoded& to, Warmup& warmup) {
  const int ic = rows.ic();
  const int planes = planes_of(rounding);
  const Second second = second_for(rounding);
  const Encoding& encoding = to.encoding;
  auto start_of = [&](int plane) { return to.x + (row * planes + plane) * to.stride; };
  // Other cores may hold these lines from the last call, and stores would win them back one by one.
  auto prefetch_piece = [&](int64_t first) {
    if (!to.is_shared) return;
    const int64_t end = std::min<int64_t>(first + kPieceValues, ic);
    for (int64_t at = first; at < end; at += kLine) {
      for (int plane = 0; plane < planes; ++plane) prefetch_to_write(start_of(plane) + at);
    }
  };
  prefetch_piece(0);
  warmup.fetch(kPieceValues / kValuesPerLine);

  const FormatId format = encoding.format;
  RowScale result{};
  auto encode_piece = [&](int64_t first, int count, const Piece& piece) {
    prefetch_piece(first + kPieceValues);
    warmup.fetch(count / kValuesPerLine);
    for (int plane = 0; plane < planes; ++plane) {
      const Encode work{.q = piece[plane],
                        .high = second == Second::high ? piece[1] : nullptr,
                        .first = int(first),
                        .count = int(round_up(count, kLine)),
                        .row = start_of(plane),
                        .lines = to.lines,
                        .format = format};
      result.offset[plane] += kernels.of(encoding.arithmetic).encode(work);
    }
  };
  result.scale = take_pieces(kernels, rows, row, second, encoding, scratch, encode_piece);
  to.scales[row] = result;
}

void quantize_rows(const Kernels& kernels, const void* x, Dtype dtype, int64_t count, int64_t ic, int8_t* q,
                   float* scales, float* rotated) {
  const DefaultFloatMode mode;
  const Dtype quantized_dtype = rotated ? Dtype::float32 : dtype;
  for (int64_t row = 0; row < count; ++row) {
    const uint8_t* values = static_cast<const uint8_t*>(x) + row * ic * size_of(dtype);
    if (rotated) values = widened(kernels, values, dtype, int(ic), /*rotates=*/true, rotated);
    auto copy_piece = [&](int64_t first, int size, const Piece& piece) {
      std::memcpy(q + row * ic + first, piece[0], size_t(size));
    };
    scales[row] =
        quantize_row(kernels, values, quantized_dtype, ic, Second::nothing, /*reach=*/0, copy_piece);
  }
}

}  // namespace intelgemm
