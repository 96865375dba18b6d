// Times the real kernels on this CPU, for costs.py. README.md has the command.
//
// Each is scaled by a kernel whose cost on the Xeon is settled: `quantize` for work on rows, and `gate` for
// the floats of attention.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>

#if defined(__AVX512VNNI__)
#include "kernels/avx512.h"
#else
#include "kernels/avx2.h"
#endif
#include "kernels/family.h"

namespace intelgemm {
namespace {

#if defined(__AVX512VNNI__)
using V = Zmm;
#else
using V = Ymm;
#endif

constexpr int kCount = 4096, kQueries = 32;
constexpr double kQuantizeNs = 0.14, kGateNs = 0.38;

alignas(kLine) float x[kCount], y[kCount], states[kQueries * (512 + kStateExtra)];
alignas(kLine) int8_t q[2][kCount];
alignas(kLine) uint8_t bytes[2][512 * kBlockKeys];

template <class Work>
double best_ns(Work&& work) {
  double best = 1e18;
  for (int round = 0; round < 3000; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < 8; ++i) {
      work();
      asm volatile("" : : "r"(x), "r"(y), "r"(states), "r"(q), "r"(bytes) : "memory");
    }
    best = std::min(best, double((std::chrono::steady_clock::now() - start).count()) / 8);
  }
  return best;
}

double quantizing_ns(Second second) {
  return best_ns([&] {
    float top = amax<V>(x, Dtype::float32, kCount);
    if (second == Second::high) top = std::min(top, 4 * sum_of_magnitudes<V>(x, kCount) / kCount);
    quantize<V>(x, Dtype::float32, kCount, 127 / top, second, q[0], q[1]);
    Verbatim<V>::encode({q[0], second == Second::high ? q[1] : nullptr, 0, kCount, bytes[0], kCount / kLine});
    if (second == Second::residual) Verbatim<V>::encode({q[1], nullptr, 0, kCount, bytes[1], kCount / kLine});
  });
}

__attribute__((noinline)) void no_multiply(const Dot& d) { asm volatile("" : : "r"(d.sums) : "memory"); }

// For one query and one block, without the integer products.
double attending_ns(int parts, int value_size) {
  static RowScale query_scales[kQueries];
  static uint16_t scales[kBlockKeys];
  static int positions[kQueries];
  std::fill_n(positions, kQueries, kBlockKeys);
  const Queries queries{bytes[0], kLine, query_scales};
  const Stored stored{bytes[1], scales, value_size};
  const Attend work{.queries = {queries, queries},
                    .keys = {stored, stored},
                    .values = stored,
                    .parts = parts,
                    .planes = 1,
                    .positions = positions,
                    .count = kQueries,
                    .first_key = 0,
                    .window = 1 << 20,
                    .scales = scales,
                    .ahead = 0,
                    .states = states};
  return best_ns([&] { attend<V, no_multiply, no_multiply>(work); }) / kQueries;
}

// For one product of the delta rule, over a whole block.
double recurring_ns() {
  constexpr int kKeySize = 128, kStride = 2 * kKeySize + kLineFloats + sizeof(DeltaWeights) / sizeof(float);
  alignas(kLine) static float floats[kBlockKeys * kStride], slice[(kKeySize + kBlockKeys) * kLineFloats];
  const DeltaTokens tokens{.q = floats,
                           .k = floats + kKeySize,
                           .v = floats + 2 * kKeySize,
                           .weights = reinterpret_cast<DeltaWeights*>(floats + 2 * kKeySize + kLineFloats),
                           .stride = kStride,
                           .key_size = kKeySize,
                           .first_slot = 0,
                           .count = kBlockKeys};
  return best_ns([&] { recur<V>(tokens, slice, 0); }) /
         (kBlockKeys * 2 * kLineFloats * (kKeySize + kBlockKeys / 2));
}

}  // namespace
}  // namespace intelgemm

int main() {
  using namespace intelgemm;
  std::mt19937 random;
  for (float& value : x) value = std::normal_distribution<float>()(random);
  const double rows = kQuantizeNs * kCount / quantizing_ns(Second::residual);
  const double floats = kGateNs * kCount / best_ns([] { gate<V>(x, x, kCount, {Activation::silu}, y); });
  auto say = [](const char* name, double ns) { std::printf("%s %.3g\n", name, ns); };
  say("outliers", rows * quantizing_ns(Second::high) / kCount);
  say("rotate", rows * best_ns([] { rotate<V, false>(x, kCount); }) / kCount);
  say("quantize_head", rows * best_ns([] {
                         for (int at = 0; at < kCount; at += 128) quantize_head<V>(x + at, 128, 1, q[0]);
                       }) / kCount);
  say("repack", rows * best_ns([] { keys_to_values<V>(bytes[0], 512, bytes[1]); }) / (512 * kBlockKeys));
  const double narrow = attending_ns(1, 128);
  const double value = (attending_ns(1, 512) - narrow) / (512 - 128);
  say("softmax", floats * (narrow - 128 * value));
  say("second_part", floats * (attending_ns(2, 128) - narrow));
  say("add_value", floats * value);
  say("encode", rows * best_ns([] {
                  Verbatim<V>::encode({q[0], q[1], 0, kCount, bytes[0], kCount / kLine});
                }) / kCount);
  say("convolve", floats * best_ns([] { convolve<V>(x, x, 4, 512, y); }) / 512);
  say("delta_product", floats * recurring_ns());
}
