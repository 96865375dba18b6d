// Reads a matrix from a file, and quantizes and packs it, on the whole team. Each thread does panels of its
// own node, one at a time, so nothing as large as the matrix is held beside it.
#pragma once

#include "ops/multiply.h"
#include "program/executor.h"

namespace intelgemm {

// The first three are those of Dtype.
enum class StoredType : uint8_t { float32, bfloat16, float16, e4m3, e5m2, int8 };
constexpr const char* kStoredTypeNames[] = {"F32", "BF16", "F16", "F8_E4M3", "F8_E5M2", "I8"};

struct StoredRows {
  int file;
  int64_t offset;
  StoredType type;
  // For the types of one byte: a scale for each block of height x width. int8's blocks span whole rows.
  const float* scales;
  int height, width;
  const float* factors;  // unless null, one for each input
};

inline int read_fully(int file, int64_t offset, uint8_t* to, int64_t bytes) {
  while (bytes > 0) {
    const ssize_t count = pread(file, to, size_t(bytes), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count == 0 ? -1 : errno;
    to += count;
    offset += count;
    bytes -= count;
  }
  return 0;
}

// E5M2 is the top of a float16. E4M3 becomes one that is 256 times too small, but for its NaN.
inline void fp8_to_halves(const uint8_t* __restrict bytes, int count, StoredType type,
                          uint16_t* __restrict halves) {
  if (type == StoredType::e5m2) {
    for (int i = 0; i < count; ++i) halves[i] = uint16_t(bytes[i] << 8);
    return;
  }
  for (int i = 0; i < count; ++i) {
    const auto moved = uint16_t(int16_t(bytes[i] << 8) >> 1 & 0xBFFF);
    halves[i] = uint16_t(moved | ((moved + 0x80) & 0x4000));
  }
}

class Reader final : public Task {
 public:
  Reader(Program& program, const Kernels& kernels, const StoredRows& from, Matrix& matrix, int shares)
      : kernels_(kernels),
        from_(from),
        matrix_(matrix),
        workspace_(program.workspace()),
        node_ends_(program.team().node_ends),
        shares_(shares),
        ic_(matrix.ic()),
        row_bytes_(int64_t(ic_) * (from.type >= StoredType::e4m3 ? 1 : size_of(Dtype(from.type)))),
        room_(round_up(ic_, kLine)) {
    program.workspace().reserve_own(room_ * (4 + 2 + kPanelWidth) + kPanelWidth * row_bytes_);
  }

  void run(int seat, Claim& claim) const override {
    const DefaultFloatMode mode;
    const auto [begin, end] = cost_range(claim.share(), shares_, node_ends_, [&](int node) {
      int64_t panels = 0;
      for (const Slab& slab : matrix_.slabs()) panels += slab.node < node ? slab.panels : 0;
      return panels;
    });
    do {
      const int first = int(begin + chunk_start(end - begin, claim.chunk(), claim.chunks()));
      const int last = int(begin + chunk_start(end - begin, claim.chunk() + 1, claim.chunks()));
      for (const Slab& slab : matrix_.slabs()) {
        const int stop = std::min(last - slab.first_panel, slab.panels);
        for (int panel = std::max(first - slab.first_panel, 0); panel < stop && error == 0; ++panel)
          read_panel(slab, panel, workspace_.own(seat));
      }
    } while (claim.next());
  }

  const char* name() const override { return "read"; }

  mutable std::atomic<int> error{0};

 private:
  const float* scales_of(int64_t row) const {
    return from_.scales + row / from_.height * ceil_div(ic_, from_.width);
  }

  void widen(const uint8_t* values, int64_t row, uint16_t* halves, float* floats) const {
    if (from_.type < StoredType::e4m3) return kernels_.widen(values, Dtype(from_.type), ic_, floats);
    fp8_to_halves(values, ic_, from_.type, halves);
    kernels_.widen(halves, Dtype::float16, ic_, floats);
    const float exact = from_.type == StoredType::e4m3 ? 256.0f : 1.0f, *scale = scales_of(row);
    for (int start = 0; start < ic_; start += from_.width, ++scale) {
      for (int i = start, end = std::min(start + from_.width, ic_); i < end; ++i)
        floats[i] = floats[i] * exact * *scale;
    }
  }

  void read_panel(const Slab& slab, int panel, uint8_t* scratch) const {
    auto* const floats = reinterpret_cast<float*>(scratch);
    auto* const halves = reinterpret_cast<uint16_t*>(floats + room_);
    auto* const q = reinterpret_cast<int8_t*>(halves + room_);
    auto* raw = reinterpret_cast<uint8_t*>(from_.type == StoredType::int8 ? q : q + kPanelWidth * room_);
    const int64_t first = slab.first_channel(panel);
    if (const int failure =
            read_fully(from_.file, from_.offset + first * row_bytes_, raw, slab.channels(panel) * row_bytes_))
      return error.store(failure);
    float scales[kPanelWidth], *const rotated = slab.is_rotated ? floats : nullptr;
    for (int row = 0; row < slab.channels(panel); ++row) {
      const uint8_t* const values = raw + row * row_bytes_;
      if (from_.type < StoredType::e4m3 && !from_.factors) {
        quantize_rows(kernels_, values, Dtype(from_.type), 1, ic_, q + row * ic_, scales + row, rotated);
        continue;
      }
      if (from_.type == StoredType::int8) {
        scales[row] = *scales_of(first + row);
        continue;
      }
      widen(values, first + row, halves, floats);
      if (from_.factors) std::transform(floats, floats + ic_, from_.factors, floats, std::multiplies());
      quantize_rows(kernels_, floats, Dtype::float32, 1, ic_, q + row * ic_, scales + row, rotated);
    }
    matrix_.pack_panel(slab, panel, {q}, scales);
  }

  const Kernels& kernels_;
  const StoredRows& from_;
  Matrix& matrix_;
  const Workspace& workspace_;
  const std::vector<int>& node_ends_;
  const int shares_, ic_;
  const int64_t row_bytes_, room_;
};

// A row that is not finite gets a scale of NaN. Returns 0, an errno, or -1 if the file ends too soon.
inline int read_matrix(Executor& executor, const Kernels& kernels, const StoredRows& from, Matrix& matrix) {
  constexpr int64_t kSmallestShare = 64 << 10;
  const int64_t wanted = int64_t(matrix.oc()) * matrix.ic() / kSmallestShare;
  const int shares = int(std::clamp<int64_t>(wanted, 1, executor.config().node_ends.back()));
  Dispatch dispatch(executor);
  const Reader reader(dispatch.program(), kernels, from, matrix, shares);
  dispatch.program().append({&reader, shares, shares > 1 ? 6 : 1});
  dispatch.run();
  return reader.error;
}

}  // namespace intelgemm
