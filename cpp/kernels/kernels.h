// The table that every kernel family fills in. A *family* is the kernels for one instruction set.
// Kernels are stateless functions: no threads, no allocation, no Python.
//
// A row of activations is *quantized* to int8, and then *encoded* into the form that the family's
// multiply reads. It has one *plane*, or two if a *residual* follows it, which is its rounding error
// quantized once more. A multiply takes each plane as a row. A lone plane may have *outliers*; see lists.h.
//
// A file that is named after a family is compiled for its instruction set. So it keeps its code in an
// anonymous namespace, and calls no inline function from outside one: the linker could hand that copy to
// other callers.
#pragma once

#include "base/sizes.h"
#include "formats/format.h"

namespace intelgemm {

// What each family's multiply can hold in registers. The planner asks for these on any CPU.
//
// A *stream* is a run of weights that is read in order of address. A multiply reads several streams side
// by side, which keeps more cache misses in flight. A *bundle* is up to four panels multiplied together.
constexpr int kBundlePanels = 4;
constexpr int kMaxStreams = 16;
constexpr int kAmxRows = 16;  // AMX takes rows in this many, and may touch that far past the last

struct Limits {
  int tile_rows;      // the most rows that one pass over the weights takes
  int tile_sums;      // the most rows times panels
  int streamed_rows;  // the most rows for which there are loops of over four streams
};

constexpr Limits kAmxLimits = {
    .tile_rows = kAmxRows, .tile_sums = kAmxRows * kBundlePanels, .streamed_rows = 0};
constexpr Limits kAvx512Limits = {.tile_rows = 6, .tile_sums = 24, .streamed_rows = 8};  // with VNNI too
constexpr Limits kAvxVnniLimits = {.tile_rows = 6, .tile_sums = 6, .streamed_rows = 4};
constexpr Limits kAvx2Limits = {.tile_rows = 5, .tile_sums = 5, .streamed_rows = 4};
constexpr Limits kPortableLimits = {.tile_rows = 1, .tile_sums = kBundlePanels, .streamed_rows = 0};

namespace {
constexpr int panels_in_registers(const Limits& limits, int rows) {
  if (rows > limits.tile_rows) return 1;
  return limits.tile_sums / rows < kBundlePanels ? limits.tile_sums / rows : kBundlePanels;
}
}  // namespace

constexpr int kSumsStride = kBundlePanels * kPanelWidth;  // sums from one row to the next

// Where a prefetch puts its line. `both` is l1, and l2 for the line that is kFarAhead bytes further on.
constexpr int kFarAhead = 3072;
enum class Hint : uint8_t { none, l1, l2, nta, both };
constexpr const char* kHintNames[] = {"none", "l1", "l2", "nta", "both"};

enum class Activation : uint8_t { silu, gelu, gelu_tanh, sigmoid, clamped };
constexpr const char* kActivationNames[] = {"silu", "gelu", "gelu_tanh", "sigmoid", "clamped"};

// activation(gate) * up. `clamped` is gate * sigmoid(steepness * gate) * (up + 1), after the gate has been
// limited from above, and up on both sides.
struct Gating {
  Activation activation;
  float steepness = 0, limit = 0;
};

// One step of a multiply: sums[row][panel][channel] = x[row] . weights[panel][channel]. The sums wrap
// around, and still lack the row's offset. Each further bundle has its sums after those of the one before.
// With groups, the sums are doubles that hold integers. With exact groups, a panel has a line of low sums and
// then a line of high ones, which count 256 times as much.
struct Dot {
  const Format* format;
  const uint8_t* weights;
  int64_t panel_step;  // bytes from one panel to the next of this Dot
  const uint8_t* x;    // the first encoded row, from `first_quad` on
  int64_t x_stride;
  int first_quad;
  int x_lines;  // the lines of activations that an encoded row has room for
  int32_t* sums;
  int rows, panels, quads;
  bool has_outliers = false;
  bool are_rows_new = false;  // to this core, so they are likely to miss its caches
  bool are_adjacent = false;  // its panels are short and lie end to end, so they are prefetched as one stream
  int fold;         // a lone panel or a bundle may be read as this many streams: 1, 2 or a multiple of 4
  bool accumulate;  // add to the sums that are there
  Hint hint;
  int64_t ahead;      // bytes from each weight to the one that is prefetched as it is read; may be negative
  int64_t following;  // bytes from these weights to the next Dot's, or 0 if that is not known
  // These three are for int8 weights that another format's multiply has expanded from its own.
  int64_t ahead_step = 0;         // unless 0, the `panel_step` of the weights to prefetch
  int ahead_quad_bytes = kLine;   // and the size of their quads
  int sums_stride = kSumsStride;  // only AMX takes another
  // If set, a kernel whose multiplies run beside other instructions calls this while they do, with the
  // number of rows whose sums are complete.
  void (*rows_done)(void* context, int rows) = nullptr;
  void* context = nullptr;
};

// The next whole lines of one plane, on their way into a row that has room for `lines`.
struct Encode {
  const int8_t* q;
  const int8_t* high;  // null unless the row may have outliers
  int first, count;    // of the activations
  uint8_t* row;
  int lines;
  FormatId format = kInt8Id;  // only the rows for groups depend on it
};

// What `quantize` writes beside a row's bytes: its residual, or the high bytes of its outliers.
enum class Second : uint8_t { nothing, residual, high };

// What turns the sums of a quantized row back into floats.
struct RowScale {
  float scale;
  int32_t offset[2];  // what `encode` returned, for each plane
};

// Turns a bundle's sums into outputs: offset, scales, bias, one rounding.
struct Finish {
  const int32_t* sums;
  const RowScale* row_scales;
  const uint8_t* trailer;  // of the first panel
  int64_t panel_step;
  uint8_t* out;
  int64_t out_stride, out_step;  // bytes from row to row, and from panel to panel
  int rows, planes, panels;
  int last_width;  // channels of the last panel
  Dtype dtype;
  bool has_bias;
  bool bypass_cache;  // allowed only if the rows are whole, aligned lines
  bool adds;          // to what `out` holds, which must be float32 with room for whole panels
};

// One row of a weighted sum.
struct Term {
  const float* values;
  float weight;
};

// Attention takes keys in *blocks* of this many positions. attend.h has its arithmetic.
constexpr int kBlockKeys = 64;
// A query's *state* is the weighted sum of the values that it has seen so far, then a line of partial sums
// of the weights, then a line that starts with its *top*, a whole number near its largest score.
constexpr int kStateExtra = 2 * kLineFloats;

// A block's keys or values, or a part of its keys. decoder/key_format.h has their layout.
struct Stored {
  const uint8_t* bytes;
  const uint16_t* scales;  // bfloat16, for each position
  int size;                // a multiple of 16
};

// Queries that are encoded as rows for int8 weights. A query's planes follow each other.
struct Queries {
  uint8_t* x;
  int64_t stride;
  RowScale* scales;
};

// Some queries of one key head, against one block of its keys and values.
struct Attend {
  Queries queries[2];  // a score is the sum over `parts` of these times `keys`
  Stored keys[2], values;
  int parts, planes;
  const int* positions;  // of each query, in rising order
  int count;
  int first_key;           // the position at which the block starts
  int window;              // a query sees this many positions, up to its own
  const uint16_t* scales;  // all of the block's
  int64_t ahead;           // bytes to the block to prefetch, or 0
  float* states;
  // If set, there are no values. `states` then gets each key's sum, over the queries, of these weights times
  // the positive scores.
  const float* index_weights = nullptr;
};

struct AttentionKernels {
  // Turns the pairs (x[i], x[i + pairs]) in place. `turns` holds the cosines, and then the sines.
  void (*turn)(float* x, const float* turns, int pairs);
  // Rotates a head in place, and quantizes it. `size` is a multiple of 16, and x and each plane of q reach to
  // a multiple of 64. Returns the scale, which a bfloat16 holds, or NaN if a value is not finite.
  float (*quantize)(float* x, int size, int planes, int8_t* q);
  // From one plane in the layout of keys to the same in that of values.
  void (*keys_to_values)(const uint8_t* keys, int size, uint8_t* values);
  // Sets states to having seen no key.
  void (*clear)(float* states, int count, int value_size);
  void (*attend)(const Attend&);  // between `enter` and `leave`
  // Adds each state to its total.
  void (*merge)(const float* states, int count, int value_size, float* totals);
  // Writes the first `count` values of a state's result, and spoils the state.
  void (*conclude)(float* state, int value_size, int count, float* out);
};

// A smaller decay counts as zero, which keeps denormals out.
constexpr float kLeastLogDecay = -30;

// How much of a head's block goes into one token. decoder/delta_rule.h has the terms.
struct alignas(kLine) DeltaWeights {
  // For each slot, what is left of it times its key's product with the token's k, and then with its q.
  float of_updates[2][kBlockKeys];
  float of_matrix;  // what is left of S
  float strength;
};

// Consecutive tokens of one block. Each pointer is to the first token's, and the next is `stride` floats on.
struct DeltaTokens {
  const float* q;
  const float* k;
  float* v;  // one slice of it, which the result replaces
  DeltaWeights* weights;
  int64_t stride;
  int key_size;  // a multiple of 16
  int first_slot;
  int count;

  [[gnu::always_inline]] DeltaWeights& weights_of(int token) const {
    return *reinterpret_cast<DeltaWeights*>(reinterpret_cast<float*>(weights) + token * stride);
  }
};

// A block's `keys` are [channel][slot]. A `slice` has a line for each row of S, and then for each update.
struct DeltaKernels {
  // silu of the sum over the taps. Both arrays are [tap][channel], and `channels` is a multiple of 16.
  void (*convolve)(const float* inputs, const float* weights, int taps, int channels, float* out);
  // Adds the tokens' k to the keys, and writes the products into their weights, not yet decayed.
  void (*compare_keys)(const DeltaTokens&, float* keys);
  // Decays the products of the token in `slot`, and sets `of_matrix`. It may run in place.
  void (*decay)(const float* log_decays, int slot, const DeltaWeights& products, DeltaWeights& out);
  // Adds the tokens' updates to the slice, and writes their results. `ahead` is as in Attend.
  void (*recur)(const DeltaTokens&, float* slice, int64_t ahead);
  // Writes S as it is after a whole block. `left` has the decays at its end. It may run in place.
  void (*fold)(const float* before, const float* keys, const DeltaWeights& left, int key_size, float* after);
};

// What a family must put back on a thread that it borrowed.
struct alignas(kLine) ThreadState {
  uint8_t bytes[kLine];
};

// A family's multiply for one arithmetic.
struct FormatKernels {
  int encoded_size, size_with_outliers;  // bytes that an encoded row needs for each activation
  // Returns these activations' part of the row's *offset*, which is added to each of its sums.
  int32_t (*encode)(const Encode&);
  void (*dot)(const Dot&);
  void (*finish)(const Finish&);
};

struct Kernels {
  Limits limits;

  // The largest magnitude, or a non-finite value if there is one.
  float (*amax)(const void* x, Dtype dtype, int64_t count);
  float (*sum_of_magnitudes)(const float* x, int count);
  // round(x * factor). It pads both results with zeros to a whole line.
  void (*quantize)(const void* x, Dtype dtype, int count, float factor, Second, int8_t* q, int8_t* second);
  void (*rotate)(float* x, int count);  // in place; see rotate.h
  void (*rotate_back)(float* x, int count);
  FormatKernels multiplies[kArithmeticCount];
  void (*gate)(const float* gate, const float* up, int count, Gating gating, float* out);
  // out = the weighted sum of the terms, in their order, over [begin, end)
  void (*mix)(const Term* terms, int count, int64_t begin, int64_t end, Dtype dtype, void* out);
  // out = x / sqrt(mean(x * x) + epsilon) * weights. It may run in place.
  void (*norm)(const float* x, const float* weights, int count, float epsilon, float* out);
  // e^x in place, up to the next multiple of 16 after `count`.
  void (*exponentials)(float* x, int count);
  // Converts to float32.
  void (*widen)(const void* x, Dtype dtype, int count, float* out);
  AttentionKernels attention;
  DeltaKernels delta;
  // A thread calls these before and after it uses `dot` and `finish` on at most `rows` rows.
  void (*enter)(int rows, ThreadState& saved);
  void (*leave)(const ThreadState& saved);

  // It is always inlined, so that no file makes a copy.
  [[gnu::always_inline]] constexpr const FormatKernels& of(Arithmetic arithmetic) const {
    return multiplies[int(arithmetic)];
  }
};

// All but the last exist only on x86-64.
extern const Kernels kAmx, kVnni, kAvxVnni, kAvx512, kAvx2, kPortable;

}  // namespace intelgemm
