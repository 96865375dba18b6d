// The table that every kernel family fills in. Kernels are stateless functions over packed data:
// no threads, no allocation, no Python.
//
// Weights are stored as w + 128 in panels of 16 output channels. One 64-byte line holds a quad:
// four input channels of each of the 16. VNNI and AMX multiply that layout as it lies.
//
// Each family's file is compiled for its own instruction set. So it keeps all its code in an
// anonymous namespace and uses no library template: the linker could hand that copy to other callers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace intelgemm {

constexpr int kLine = 64;
constexpr int kPanelWidth = 16;
constexpr int kQuad = 4;
constexpr int kMaxPanels = 4;                          // in a group, whose sums lie side by side
constexpr int kMaxStreams = 16;                        // that one Dot reads
constexpr int kSumsStride = kMaxPanels * kPanelWidth;  // int32 sums a row
constexpr int kTileQuads = 16;  // AMX reads this many at once, so ranges of ic start on a multiple
constexpr int kTileRows = 16;   // and it may touch this many rows past the last of x and the sums

enum class Dtype : uint8_t { float32, bfloat16, float16 };
enum class Hint : uint8_t { none, l1, l2, nta };
enum class Activation : uint8_t { silu, gelu, gelu_tanh };

// sums[row][panel][channel] (+)= x[row] . weights[panel][channel], wrapping, up to the row's offset.
// Each further group of panels has its sums after those of the group before.
struct Dot {
  const uint8_t* weights;
  int64_t panel_step;  // bytes from one panel to the next of this Dot
  const uint8_t* x;    // the first row, from `first_quad` on, as `encode` wrote it
  int64_t x_stride;
  int first_quad, x_lines;
  int32_t* sums;
  int rows, panels, quads;
  int fold;  // one panel or four may be read as this many streams: 1, 2 or a multiple of 4
  bool accumulate;
  Hint hint;
  int64_t ahead;      // bytes from each weight to the one that is prefetched in its place
  int64_t following;  // bytes from these weights to the next Dot's, or 0 if that is not known
};

struct RowScale {
  float scale;
  int32_t offset[2];  // what `encode` returned, for the row and for its residual
};

// Turns sums into outputs: offset, scales, bias, one rounding.
struct Finish {
  const int32_t* sums;
  const RowScale* row_scales;
  const uint8_t* trailer;  // the first panel's 16 scales, then its 16 biases
  int64_t panel_step;
  uint8_t* out;
  int64_t out_stride, out_step;  // bytes from row to row, and from panel to panel
  int rows, planes, panels;      // planes is 2 when each row is followed by its residual
  int last_width;                // channels of the last panel
  Dtype dtype;
  bool has_bias;
  bool stream;  // the rows are whole aligned lines that should bypass the cache
};

struct Term {
  const float* values;
  float weight;
};

// A plain read, against which the multiply is measured.
struct Read {
  int streams;  // 1, 2, 4, 8, 12 or 16
  Hint hint;
  int distance;
};

// What a family must put back on a thread that it borrowed.
struct alignas(kLine) ThreadState {
  uint8_t bytes[kLine];
};

struct Kernels {
  const char* name;
  int encoded_size;   // bytes that an encoded row needs for each activation
  int streamed_rows;  // the most for which a Dot that does not accumulate may have over four streams

  // The largest magnitude, or a non-finite value if there is one.
  float (*amax)(const void* x, Dtype dtype, int64_t count);
  // round(x * factor), and its residual unless that is null. Pads both with zeros to a whole line.
  void (*quantize)(const void* x, Dtype dtype, int count, float factor, int8_t* q, int8_t* residual);
  // Writes the next whole lines of q into a row that has room for `lines`, from activation `first`
  // on. Returns what to add to the row's sums for them.
  int32_t (*encode)(const int8_t* q, int first, int count, uint8_t* row, int lines);
  void (*dot)(const Dot&);
  // For the baseline: two panels whose lines alternate. Null where there is no such kernel.
  void (*dot_paired)(const Dot&);
  void (*finish)(const Finish&);
  // out = activation(gate) * up
  void (*gate)(const float* gate, const float* up, int count, Activation activation, float* out);
  // out = the weighted sum of the terms, in their order, over [begin, end)
  void (*mix)(const Term* terms, int count, int64_t begin, int64_t end, Dtype dtype, void* out);
  uint32_t (*read)(const uint8_t* data, int64_t bytes, const Read& how);
  // Bracket a thread's use of `dot` and `finish` on at most `rows` rows.
  void (*enter)(int rows, ThreadState& saved);
  void (*leave)(const ThreadState& saved);
};

extern const Kernels kPortable;
#if defined(__x86_64__)
extern const Kernels kAvx2, kAvx512, kVnni, kAmx;
#endif

namespace {
constexpr int size_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
}  // namespace

}  // namespace intelgemm
