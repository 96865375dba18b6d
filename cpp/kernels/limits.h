// What each family's multiply can hold in registers. The planner asks for these on any CPU, so they
// stand apart from the kernels.
//
// A *stream* is a run of weights that is read in order of address. A multiply reads several streams side
// by side, which keeps more cache misses in flight. A *bundle* is up to four panels that are multiplied
// together.
#pragma once

namespace intelgemm {

constexpr int kBundlePanels = 4;
constexpr int kMaxStreams = 16;
constexpr int kAmxRows = 16;  // AMX takes rows in this many, and may touch that far past the last

struct Limits {
  int tile_rows;      // the most rows that one pass over the weights takes
  int tile_sums;      // the most rows times panels
  int streamed_rows;  // the most rows for which there are loops of over four streams
};

constexpr Limits kAmxLimits = {kAmxRows, kAmxRows * kBundlePanels, 0};
constexpr Limits kAvx512Limits = {6, 24, 8};  // with VNNI too
constexpr Limits kAvxVnniLimits = {6, 6, 4};
constexpr Limits kAvx2Limits = {5, 5, 4};
constexpr Limits kPortableLimits = {1, kBundlePanels, 0};

namespace {
constexpr int panels_in_registers(const Limits& limits, int rows) {
  if (rows > limits.tile_rows) return 1;
  return limits.tile_sums / rows < kBundlePanels ? limits.tile_sums / rows : kBundlePanels;
}
}  // namespace

}  // namespace intelgemm
