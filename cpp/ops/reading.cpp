#include "ops/reading.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <vector>

#include "ops/encoding.h"
#include "runtime/float_mode.h"
#include "schedule/nodes.h"

namespace intelgemm {
namespace {

// Returns as read_matrix does.
int read_fully(int file, int64_t offset, uint8_t* to, int64_t bytes) {
  while (bytes > 0) {
    const ssize_t count = pread(file, to, size_t(bytes), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return errno;
    if (count == 0) return kFileTooShort;
    to += count;
    offset += count;
    bytes -= count;
  }
  return 0;
}

bool is_dtype(StoredType type) { return type < StoredType::e4m3; }
int value_bytes(StoredType type) { return is_dtype(type) ? size_of(Dtype(type)) : 1; }

// E5M2 is the top of a float16.
void e5m2_to_halves(const uint8_t* __restrict bytes, int count, uint16_t* __restrict halves) {
  for (int i = 0; i < count; ++i) halves[i] = uint16_t(bytes[i] << 8);
}

// E4M3's exponent has one bit fewer than float16's, so each result is too small by this factor.
constexpr float kE4m3Factor = 256;

void e4m3_to_halves(const uint8_t* __restrict bytes, int count, uint16_t* __restrict halves) {
  constexpr int kTopExponentBit = 0x4000;
  for (int i = 0; i < count; ++i) {
    const auto half = uint16_t(int16_t(bytes[i] << 8) >> 1 & ~kTopExponentBit);
    // NaN has all seven bits set, so it alone carries into the top bit, which makes it float16's NaN.
    halves[i] = uint16_t(half | ((half + 0x80) & kTopExponentBit));
  }
}

class Reader final : public Task {
 public:
  Reader(Program& program, const Kernels& kernels, const StoredRows& from, const Rounder* rounder,
         Matrix& matrix, int shares)
      : kernels_(kernels),
        from_(from),
        rounder_(rounder),
        matrix_(matrix),
        workspace_(program.workspace()),
        node_ends_(program.team().node_ends),
        shares_(shares),
        ic_(matrix.ic()),
        row_bytes_(int64_t(ic_) * value_bytes(from.type)),
        padded_ic_(round_up(ic_, kLine)),
        float_rows_(rounder ? kPanelWidth : 1) {
    const int64_t bytes_per_input = float_rows_ * kFloatBytes + sizeof(uint16_t) + kPanelWidth;
    program.workspace().reserve_private(padded_ic_ * bytes_per_input + kPanelWidth * row_bytes_);
  }

  void run(int seat, Claim& claim) const override {
    const DefaultFloatMode mode;
    const auto [share_first, share_end] =
        cost_range(claim.share(), shares_, node_ends_, [&](int node) { return panels_before(node); });
    do {
      const ChunkRange chunk = chunk_range(share_first, share_end, claim);
      for (const Slab& slab : matrix_.slabs()) {
        const int first = std::max(int(chunk.first) - slab.first_panel, 0);
        const int end = std::min(int(chunk.end) - slab.first_panel, slab.panels);
        for (int panel = first; panel < end && error_ == 0; ++panel)
          read_panel(slab, panel, scratch_of(seat));
      }
    } while (claim.next());
  }

  const char* name() const override { return "read"; }
  int error() const { return error_; }

 private:
  struct Scratch {
    float* floats;     // one row, or a panel's for levels
    uint16_t* halves;  // one row
    int8_t* q;         // a panel's rows, quantized
    uint8_t* stored;   // the same rows as the file has them
  };

  Scratch scratch_of(int seat) const {
    auto* const floats = reinterpret_cast<float*>(workspace_.private_memory(seat));
    auto* const halves = reinterpret_cast<uint16_t*>(floats + float_rows_ * padded_ic_);
    auto* const q = reinterpret_cast<int8_t*>(halves + padded_ic_);
    int8_t* const stored = from_.type == StoredType::int8 && !rounder_ ? q : q + kPanelWidth * padded_ic_;
    return {.floats = floats, .halves = halves, .q = q, .stored = reinterpret_cast<uint8_t*>(stored)};
  }

  int64_t panels_before(int node) const {
    int64_t panels = 0;
    for (const Slab& slab : matrix_.slabs()) {
      if (slab.node < node) panels += slab.panels;
    }
    return panels;
  }

  void read_panel(const Slab& slab, int panel, const Scratch& scratch) const {
    const int64_t first = slab.first_channel(panel);
    const int rows = slab.channels(panel);
    const int error =
        read_fully(from_.file, from_.offset + first * row_bytes_, scratch.stored, rows * row_bytes_);
    if (error != 0) return error_.store(error);
    float scales[kPanelWidth];
    if (rounder_) {
      for (int row = 0; row < rows; ++row) {
        float* const floats = scratch.floats + row * padded_ic_;
        balance(scratch, row, first + row, floats);
        kernels_.rotate(floats, ic_);
      }
      rounder_->round_panel(scratch.floats, padded_ic_, rows, scratch.q, scales);
    } else {
      for (int row = 0; row < rows; ++row) scales[row] = quantize(scratch, row, first + row, slab.is_rotated);
    }
    matrix_.pack_panel(slab, panel, {.weights = scratch.q}, scales);
  }

  // Quantizes one of the panel's stored rows into its place in `scratch.q`, and returns its scale.
  float quantize(const Scratch& scratch, int row, int64_t channel, bool rotates) const {
    if (from_.type == StoredType::int8) return *block_scales_of(channel);  // it was read into its place
    const uint8_t* const stored = scratch.stored + row * row_bytes_;
    int8_t* const q = scratch.q + row * ic_;
    float* const rotated = rotates ? scratch.floats : nullptr;
    float scale;
    if (is_dtype(from_.type) && !from_.factors) {
      quantize_rows(kernels_, stored, Dtype(from_.type), /*count=*/1, ic_, q, &scale, rotated);
    } else {
      balance(scratch, row, channel, scratch.floats);
      quantize_rows(kernels_, scratch.floats, Dtype::float32, /*count=*/1, ic_, q, &scale, rotated);
    }
    return scale;
  }

  // Writes one of the panel's stored rows to `floats`, with its columns' factors.
  void balance(const Scratch& scratch, int row, int64_t channel, float* floats) const {
    widen(scratch.stored + row * row_bytes_, channel, scratch, floats);
    if (!from_.factors) return;
    for (int i = 0; i < ic_; ++i) floats[i] *= from_.factors[i];
  }

  // Writes a stored row to `floats`.
  void widen(const uint8_t* stored, int64_t channel, const Scratch& scratch, float* floats) const {
    if (is_dtype(from_.type)) return kernels_.widen(stored, Dtype(from_.type), ic_, floats);
    if (from_.type == StoredType::int8) {
      const float scale = *block_scales_of(channel);
      for (int i = 0; i < ic_; ++i) floats[i] = int8_t(stored[i]) * scale;
      return;
    }
    const bool is_e4m3 = from_.type == StoredType::e4m3;
    if (is_e4m3) {
      e4m3_to_halves(stored, ic_, scratch.halves);
    } else {
      e5m2_to_halves(stored, ic_, scratch.halves);
    }
    kernels_.widen(scratch.halves, Dtype::float16, ic_, floats);
    const float factor = is_e4m3 ? kE4m3Factor : 1.0f;
    const float* const scales = block_scales_of(channel);
    for (int start = 0; start < ic_; start += from_.width) {
      const float scale = scales[start / from_.width];
      const int end = std::min(start + from_.width, ic_);
      for (int i = start; i < end; ++i) floats[i] = floats[i] * factor * scale;
    }
  }

  const float* block_scales_of(int64_t channel) const {
    return from_.scales + channel / from_.height * ceil_div(ic_, from_.width);
  }

  const Kernels& kernels_;
  const StoredRows& from_;
  const Rounder* const rounder_;
  Matrix& matrix_;
  const Workspace& workspace_;
  const std::vector<int>& node_ends_;
  const int shares_;
  const int ic_;
  const int64_t row_bytes_;  // in the file
  const int64_t padded_ic_;
  const int float_rows_;
  mutable std::atomic<int> error_{0};
};

}  // namespace

int read_matrix(Executor& executor, const Kernels& kernels, const StoredRows& from, const Rounder* rounder,
                Matrix& matrix) {
  constexpr int64_t kFewestWeightsInShare = 64 << 10;
  constexpr int kChunks = 6;
  const int64_t most_shares = int64_t(matrix.oc()) * matrix.ic() / kFewestWeightsInShare;
  const int shares = int(std::clamp<int64_t>(most_shares, 1, executor.config().node_ends.back()));
  Dispatch dispatch(executor);
  const Reader reader(dispatch.program(), kernels, from, rounder, matrix, shares);
  dispatch.program().append({.task = &reader, .shares = shares, .chunks = shares > 1 ? kChunks : 1});
  dispatch.run();
  return reader.error();
}

}  // namespace intelgemm
