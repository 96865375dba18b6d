// Rows of activations on their way into a multiply.
#pragma once

#include <cstdint>

#include "kernels/kernels.h"

namespace intelgemm {

struct Rows {
  const void* data;
  int64_t stride;  // in bytes
  int count, ic;
  Dtype dtype;
  const int32_t* picks = nullptr;  // if set, row i is the data's row picks[i]
  const float* up = nullptr;       // if set, a row is activation(data) * up, both float32 at this stride
  Activation activation = Activation::silu;

  Rows slice(int first, int rows) const;
  // Gated rows come fresh from all the other cores, and the gate is too slow to overlap their misses.
  void fetch_gated() const;
};

// Rows as a family's `dot` reads them. Each is followed by its residual, if there are any.
struct Encoded {
  uint8_t* x;
  int64_t stride;
  int lines;  // of activations that a row has room for
  RowScale* scales;
  bool is_shared = true;  // other threads read it
};

// An odd number of lines, so that the rows of a tile fall in different cache sets.
inline int64_t encoded_stride(const Kernels& kernels, int64_t ic) {
  return (ceil_div(ic, kLine) * kernels.encoded_size | 1) * kLine;
}

// The start of a thread's weights, fetched bit by bit while it quantizes so that memory is never idle.
struct Warmup {
  uintptr_t address = 0;
  int64_t stream_step = 0;
  int streams = 0;
  int64_t lines_left = 0;  // in each stream

  void fetch(int lines);
};

// `scratch` holds a float32 row, and is needed only for a gated one.
void encode_row(const Kernels& kernels, const Rows& rows, int row, int planes, float* scratch,
                const Encoded& to, Warmup& warmup);

// The same arithmetic as plain int8: q is [count, ic].
void quantize_rows(const Kernels& kernels, const void* x, Dtype dtype, int64_t count, int64_t ic, int8_t* q,
                   float* scales);

}  // namespace intelgemm
