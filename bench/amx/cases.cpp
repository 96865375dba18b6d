// Calls each AMX loop once, between two breakpoints, for count.py. It prints the call's name and products.
#include <cstdio>
#include <cstring>
#include <random>

#include "formats/groups.h"
#include "formats/int8.h"
#include "formats/levels.h"
#include "kernels/lists.h"
#include "kernels/multiplies.h"

namespace intelgemm {

void amx_attend(const Attend& work);  // in attending.cpp

namespace {

constexpr int kMostRows = 256;
constexpr int kInputs = 1024;
constexpr int kLines = kInputs / kLine;
constexpr int kStride = (4 * kLines + 1) * kLine;

alignas(kLine) uint8_t weights[1 << 17], rows[kMostRows * kStride];
alignas(kLine) int32_t sums[kMostRows * 2 * kSumsStride];
alignas(kLine) float states[kMostRows * 1024];

// `tile_products` is what the tiles must do for it, by which the trace is checked.
template <class Work>
void trace(const char* name, int count, int64_t products, int64_t tile_products, Work&& work) {
  std::printf("%s\t%d\t%lld\t%lld\n", name, count, (long long)products, (long long)tile_products);
  std::fflush(stdout);
  asm volatile("int3" : : : "memory");
  work();
  asm volatile("int3" : : : "memory");
}

// Gives each row a list with so many entries on average.
void write_lists(double entries) {
  std::mt19937 random;
  std::bernoulli_distribution is_listed(entries * kQuadInputs / kInputs);
  for (uint8_t* row = rows; row != rows + sizeof rows; row += kStride) {
    auto* const before = reinterpret_cast<uint32_t*>(row + kLines * kLine);
    auto* const listed = reinterpret_cast<Listed*>(row + 2 * kLines * kLine);
    uint32_t count = 0;
    for (int quad = 0; quad < kInputs / kQuadInputs; ++quad) {
      if (is_listed(random)) listed[count++] = {.quad = uint16_t(quad), .note = 0, .values = 1};
      before[quad / kQuadsInLine + 1] = count;
    }
  }
}

// One block of a longer multiply, as the planner cuts it.
void multiply(const char* name, DotKernel* kernel, const Format& format, double entries) {
  write_lists(entries);
  for (const int count : {16, 64, 256}) {
    Dot d{};
    d.format = &format;
    d.weights = weights;
    d.panel_step = sizeof weights / 2;
    d.x = rows;
    d.x_stride = kStride;
    d.x_lines = kLines;
    d.sums = sums;
    d.rows = count;
    d.panels = 2;
    d.quads = kInputs / kQuadInputs;
    d.has_outliers = entries > 0;
    d.fold = 1;
    d.accumulate = true;
    d.hint = Hint::l2;
    const int64_t products = int64_t(count) * kInputs * d.panels * kPanelWidth;
    trace(name, count, products, products * format.sum_words, [&] { kernel(d); });
  }
}

// One block of keys, which all the queries see. A second part of the keys is latent attention's.
void attend(const char* name, int size, int second_size) {
  static RowScale query_scales[kMostRows];
  static uint16_t scales[kBlockKeys];
  static int positions[kMostRows];
  for (int& position : positions) position = kBlockKeys;
  const Queries queries{.x = rows, .stride = kStride, .scales = query_scales};
  const Stored stored{.bytes = weights, .scales = scales, .size = size};
  for (const int count : {16, 64}) {
    const Attend work{.queries = {queries, queries},
                      .keys = {stored, {.bytes = weights, .scales = scales, .size = second_size}},
                      .values = stored,
                      .parts = second_size > 0 ? 2 : 1,
                      .planes = 1,
                      .positions = positions,
                      .count = count,
                      .first_key = 0,
                      .window = 1 << 20,
                      .scales = scales,
                      .ahead = kLine,
                      .states = states};
    const int64_t products = int64_t(count) * kBlockKeys * (2 * size + second_size);
    trace(name, count, products, products, [&] { amx_attend(work); });
  }
}

}  // namespace
}  // namespace intelgemm

// The lists are as long as those of SmolLM2-135M.
int main() {
  using namespace intelgemm;
  multiply("int8, with no lists", amx_int8, kInt8, 0);
  multiply("int8, rotated", amx_int8, kInt8, 2.2);
  multiply("int8, not rotated", amx_int8, kInt8, 18.6);
  multiply("4-bit levels", amx_levels, levels_format(kFirstLevelsId), 0.6);
  multiply("4-bit exact groups", amx_exact_groups, *grouped_format(kFirstGroupedId, 32, true, true), 8.7);
  attend("Attention, heads of 128", 128, 0);
  attend("Latent attention", 512, 64);
}
