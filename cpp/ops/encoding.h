// Turns rows of activations into the bytes that a family's multiply reads. kernels.h has the terms.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/sizes.h"
#include "formats/format.h"
#include "kernels/kernels.h"

namespace intelgemm {

class Rows;

// The values of `activations`. docs/numerics.md has their arithmetic.
enum class Rounding : uint8_t { int8, int8x2, int8_plus };
constexpr int planes_of(Rounding rounding) { return rounding == Rounding::int8x2 ? 2 : 1; }

// How a matrix wants its rows. Matrices that want the same share them.
struct Encoding {
  Arithmetic arithmetic = Arithmetic::int8;
  FormatId format = kInt8Id;
  bool is_rotated = false;  // see Slab for these three
  const int32_t* order = nullptr;
  const float* factors = nullptr;

  static Encoding of(const Slab& slab) {
    const Format& format = *slab.format;
    return {.arithmetic = format.arithmetic,
            .format = format.arithmetic == Arithmetic::levels ? kFirstLevelsId : format.id,  // all are alike
            .is_rotated = slab.is_rotated,
            .order = slab.order,
            .factors = slab.factors};
  }
  // See Traits. Rotation leaves few large values, so a further reach costs little, and shortens the lists.
  float reach() const {
    constexpr float kLeastIfRotated = 5;
    return std::max(kTraits[format].reach, is_rotated ? kLeastIfRotated : 0);
  }
  bool operator==(const Encoding& other) const {
    return arithmetic == other.arithmetic && format == other.format && is_rotated == other.is_rotated &&
           order == other.order && factors == other.factors;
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

// The bytes from one encoded plane to the next. They are an odd number of lines, so that the rows of a tile
// fall in different cache sets.
inline int64_t encoded_stride(const Kernels& kernels, int64_t ic, Arithmetic arithmetic = Arithmetic::int8,
                              Rounding rounding = Rounding::int8) {
  const FormatKernels& of_format = kernels.of(arithmetic);
  const int size = rounding == Rounding::int8_plus ? of_format.size_with_outliers : of_format.encoded_size;
  return (ceil_div(ic, kLine) * size | 1) * kLine;
}

// The whole lines that the scales of so many rows take.
inline int64_t scales_bytes(int64_t rows) { return round_up(rows * int64_t(sizeof(RowScale)), kLine); }

// The start of a thread's weights, fetched bit by bit while it quantizes so that memory is never idle.
struct Warmup {
  uintptr_t address = 0;
  int64_t stream_step = 0;  // in bytes
  int streams = 0;
  int64_t lines_left = 0;  // in each stream

  // Prefetches about this many further lines, over all the streams.
  void fetch(int lines) {
    for (int fetched = 0; fetched < lines && lines_left > 0; fetched += streams) {
      for (int stream = 0; stream < streams; ++stream)
        __builtin_prefetch(reinterpret_cast<const void*>(address + uintptr_t(stream * stream_step)), 0, 2);
      address += kLine;
      --lines_left;
    }
  }
};

// Computes, quantizes and encodes one of the rows, into its place in `to`. `scratch` has room for two rows of
// floats.
void encode_row(const Kernels& kernels, const Rows& rows, int row, Rounding rounding, float* scratch,
                const Encoded& to, Warmup& warmup);

// For a row that is encoded several times, this does all but the last step, for any family. `to` starts on a
// line, and has room for `quantized_row_bytes`. Rows::quantized takes the result, for the same encoding.
void quantize_once(const Kernels& kernels, const Rows& row, Rounding rounding, const Encoding& encoding,
                   float* scratch, uint8_t* to);
int64_t quantized_row_bytes(int64_t ic);

// Quantizes rows with the arithmetic of plain int8, into q, which is [count, ic]. Unless `rotated` is null,
// each row is first rotated there.
void quantize_rows(const Kernels& kernels, const void* x, Dtype dtype, int64_t count, int64_t ic, int8_t* q,
                   float* scales, float* rotated = nullptr);

}  // namespace intelgemm
