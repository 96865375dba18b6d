// Random layers of every type, with their inputs, under random plans.
#pragma once

#include <sched.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "formats/groups.h"
#include "formats/int8.h"
#include "formats/levels.h"
#include "ops/layer.h"
#include "ops/linear.h"
#include "ops/moe.h"

namespace intelgemm::test {

// The same numbers on every CPU and with every compiler.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed * 0x9E3779B97F4A7C15 + 1) {}
  uint32_t bits() {
    state_ = state_ * 6364136223846793005 + 1442695040888963407;
    return uint32_t(state_ >> 32);
  }
  int below(int bound) { return int(bits() % uint32_t(bound)); }

  // A float's bits, of any sign and mantissa, within 2^spread below 2^top.
  uint32_t float_bits(int top, int spread) {
    const uint32_t exponent = uint32_t(std::max(127 + top - below(spread), 0));
    return (bits() & 0x807FFFFF) | exponent << 23;
  }
  std::vector<float> floats(int64_t count, int top, int spread) {
    std::vector<float> values(size_t(count), 0.0f);
    for (float& value : values) {
      const uint32_t pattern = float_bits(top, spread);
      std::memcpy(&value, &pattern, sizeof value);
    }
    return values;
  }

 private:
  uint64_t state_;
};

// With more than two threads there are two nodes, and the first thread is alone on its node.
inline std::shared_ptr<Executor> make_executor(int threads) {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  TeamConfig config;
  config.seat_of_cpu.assign(CPU_SETSIZE, -1);
  for (int cpu = 0; int(config.cpus.size()) < threads; cpu = (cpu + 1) % CPU_SETSIZE) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    config.seat_of_cpu[size_t(cpu)] = int(config.cpus.size());
    config.cpus.push_back(cpu);
  }
  config.node_ends = threads > 2 ? std::vector{1, threads} : std::vector{threads};
  config.lookahead_bytes = 1 << 20;
  config.crowded = threads > CPU_COUNT(&allowed);
  return std::make_shared<Executor>(config, std::vector<Home>(config.node_ends.size()), /*lookahead=*/true);
}

inline KnobTablePtr random_knobs(Random& random, const Kernels& kernels, int threads) {
  Knobs knobs;
  knobs.kernels = &kernels;
  knobs.threads = 1 + random.below(threads);
  knobs.chunks = 1 + random.below(kMaxChunks);
  knobs.split_ic = random.below(2);
  knobs.share_rows = random.below(2);
  knobs.panels = 1 + random.below(random.below(3) ? kBundlePanels : kMaxStreams);
  knobs.fold = 1 << random.below(5);
  knobs.hint = Hint(random.below(5));
  knobs.distance = 512;
  knobs.depth = 64 * random.below(3);
  knobs.span = 128 * random.below(3);
  knobs.block_rows = 16 << random.below(3);
  knobs.ridge_rows = 1 + random.below(8);
  knobs.stream_bytes = int64_t(random.below(2)) << 30;
  return std::make_shared<KnobTable>(std::vector<KnobTable::Entry>{{.max_rows = 0, .knobs = knobs}});
}

constexpr uint64_t kFirstGroupedSeed = 1'000'000;        // from here on, most matrices have groups
constexpr uint64_t kFirstOutlierSeed = 2'000'000;        // and from here half do, and rows have outliers
constexpr uint64_t kFirstDecoderFormatSeed = 3'000'000;  // from here on, they have levels or exact groups

constexpr int kReleasedGroupedFormats = 5;  // the digests stay when a format is added

// Only the low bits of `values` count.
inline std::shared_ptr<Matrix> grouped_matrix(Random& random, std::vector<int8_t>& values,
                                              const std::vector<float>& scale, const float* bias,
                                              const Placement& placement) {
  const auto id = FormatId(kFirstGroupedId + random.below(kReleasedGroupedFormats));
  const int group_size = 32 << random.below(3);
  const int ic = int(values.size() / scale.size());
  const Format& format = *grouped_format(id, group_size, random.below(2) && !kTraits[id].has_table);
  std::vector<int16_t> factors(2 * scale.size() * size_t(format.groups(ic)));
  for (int16_t& factor : factors) factor = int16_t(random.below(65535) - 32767);
  std::vector<int32_t> order(random.below(4) == 0 ? size_t(ic) : 0);
  for (int32_t& column : order) column = random.below(ic);
  auto made = std::make_shared<Matrix>(format, scale.size(), ic, bias, placement, order);
  made->pack({.weights = values.data(),
              .multipliers = factors.data(),
              .offsets = factors.data() + factors.size() / 2},
             scale.data());
  return made;
}

// The formats take turns with the seed, so that few cases cover them all.
inline std::shared_ptr<Matrix> decoder_matrix(uint64_t seed, Random& random, std::vector<int8_t>& values,
                                              const std::vector<float>& scale, const float* bias,
                                              const Placement& placement) {
  constexpr int kFormats = kFormatCount - kFirstGroupedId;
  const auto id = FormatId(kFirstGroupedId + (seed + seed / kFormats) % kFormats);
  const int ic = int(values.size() / scale.size());
  if (id >= kFirstLevelsId) {
    const auto factors = std::make_shared<InputFactors>(InputFactors{random.floats(ic, 0, 3)});
    auto made = std::make_shared<Matrix>(levels_format(id), scale.size(), ic, bias, placement,
                                         std::vector<int32_t>{}, true, random.below(2) ? factors : nullptr);
    made->pack({.weights = values.data()}, scale.data());
    return made;
  }
  const int group_size = 32 << random.below(3);
  const bool has_offsets = random.below(2) && !kTraits[id].has_table;
  const Format& format = *grouped_format(id, group_size, has_offsets, /*is_exact=*/true);
  const int largest = kLargestExactWeight / kTraits[id].centre / (1 + has_offsets);
  std::vector<int16_t> factors(2 * scale.size() * size_t(format.groups(ic)));
  for (int16_t& factor : factors) factor = int16_t(random.below(2 * largest + 1) - largest);
  auto made = std::make_shared<Matrix>(format, scale.size(), ic, bias, placement);
  made->pack({.weights = values.data(),
              .multipliers = factors.data(),
              .offsets = factors.data() + factors.size() / 2},
             scale.data());
  return made;
}

// Draws the weights of random ops, and their plans.
// Each statement draws at most once from `random`, since compilers order arguments differently.
class OpMaker {
 public:
  OpMaker(uint64_t seed, Random& random, Executor& executor, const Kernels& kernels, Random& planner)
      : seed_(seed), random_(random), executor_(executor), kernels_(kernels), planner_(planner) {}

  OpPtr linear(Rounding rounding, int ic, int oc, bool has_two_outputs) {
    std::vector<MatrixPtr> matrices = {matrix(ic, oc)};
    if (has_two_outputs) matrices.push_back(matrix(ic, 17));
    return std::make_shared<Linear>(rounding, matrices, plans());
  }

  OpPtr mlp(Rounding rounding, int ic, int oc) {
    return std::make_shared<GatedMlp>(rounding, expert(ic, oc), plans(), plans());
  }

  // `experts` counts the shared one.
  OpPtr moe(Rounding rounding, int ic, int oc, int experts, bool has_shared) {
    std::vector<MlpWeights> weights;
    for (int i = 0; i < experts; ++i) weights.push_back(expert(ic, oc));
    return std::make_shared<Moe>(rounding, weights, has_shared ? plans() : nullptr, std::vector{plans()},
                                 std::vector{plans()});
  }

 private:
  bool has_outliers() const { return seed_ >= kFirstOutlierSeed; }
  KnobTablePtr plans() { return random_knobs(planner_, kernels_, int(executor_.config().cpus.size())); }

  // Some seeds have scales so small that results are denormal.
  int scale_exponent() const {
    if (seed_ % 7 == 3) return -130;
    return seed_ % 7 == 5 ? -22 : -8;
  }

  MatrixPtr matrix(int ic, int oc) {
    std::vector<int8_t> values(size_t(ic * oc));
    const bool is_extreme = random_.below(6) == 0;
    for (int8_t& value : values) value = int8_t(is_extreme ? 127 + random_.below(2) : random_.below(256));
    const std::vector<float> scale = random_.floats(oc, scale_exponent(), 4);
    const std::vector<float> biases = random_.floats(oc, 0, 4);
    const float* const bias = random_.below(2) ? biases.data() : nullptr;
    const Placement placement{.node_ends = executor_.config().node_ends,
                              .homes = executor_.homes(),
                              .number = executor_.number_matrix()};
    if (seed_ >= kFirstDecoderFormatSeed)
      return decoder_matrix(seed_, random_, values, scale, bias, placement);
    if (seed_ >= kFirstGroupedSeed && random_.below(has_outliers() ? 2 : 5) > 0)
      return grouped_matrix(random_, values, scale, bias, placement);
    const bool is_rotated = has_outliers() && random_.below(2);
    auto made = std::make_shared<Matrix>(kInt8, oc, ic, bias, placement, std::vector<int32_t>{}, is_rotated);
    made->pack({.weights = values.data()}, scale.data());
    return made;
  }

  MlpWeights expert(int ic, int oc) {
    const int width = 1 + random_.below(40);
    const MatrixPtr gate = matrix(ic, width);
    const MatrixPtr up = matrix(ic, width);
    const MatrixPtr down = matrix(width, oc);
    const auto activation = Activation(random_.below(has_outliers() ? 5 : 3));
    return MlpWeights(gate, up, down, {.activation = activation, .steepness = 1.7f, .limit = 3.0f});
  }

  const uint64_t seed_;
  Random& random_;
  Executor& executor_;
  const Kernels& kernels_;
  Random& planner_;
};

// A layer with its inputs. Its results depend on `seed` alone, and its plans on `planner`.
struct Case {
  std::shared_ptr<Layer> layer;
  Dtype dtype;
  int rows;
  std::vector<uint8_t> x;
  // The routing, for a mixture of experts.
  int top_k = 0;
  std::vector<int64_t> ids;
  std::vector<float> weights;

  Case(uint64_t seed, const std::shared_ptr<Executor>& executor, const Kernels& kernels, Random& planner) {
    // The kinds without a name are plain linear layers.
    enum { kTwoOutputs = 0, kMlp = 6, kMoe = 7, kKinds = 8 };
    constexpr int kExperts = 3;
    Random random(seed);
    const int kind = random.below(kKinds);
    const bool has_outliers = seed >= kFirstOutlierSeed;
    const Rounding rounding = has_outliers ? Rounding::int8_plus : Rounding(random.below(2));
    const bool is_long = seed % 16 == 0;  // past the quantizer's first piece
    const int ic = 1 + random.below(kind < kMlp ? 260 : 90) + (is_long ? 1024 : 0);
    const int oc = random.below(6) ? 1 + random.below(is_long ? 70 : 140) : 64;
    rows = 1 + random.below(seed % 4 == 1 ? 40 : 6);
    dtype = Dtype(random.below(3));

    OpMaker maker(seed, random, *executor, kernels, planner);
    OpPtr op;
    if (kind == kMoe) {
      const bool has_shared = random.below(2);
      op = maker.moe(rounding, ic, oc, kExperts, has_shared);
      draw_routing(random, kExperts - has_shared);
    } else if (kind == kMlp) {
      op = maker.mlp(rounding, ic, oc);
    } else {
      op = maker.linear(rounding, ic, oc, kind == kTwoOutputs);
    }
    layer = std::make_shared<Layer>(executor, op);
    for (int row = 0; row < rows; ++row) draw_row(random, ic, has_outliers);
  }

  // Returns a digest of the outputs, and of the byte after each. They start on a cache line, so that
  // streaming stores are used.
  uint64_t run() const {
    std::vector<std::vector<uint8_t>> buffers;
    void* outputs[2];
    auto bytes = [&](int i) { return size_t(rows * layer->op().oc(i) * size_of(dtype)); };
    for (int i = 0; i < layer->op().outputs(); ++i) {
      uint8_t* data = buffers.emplace_back(bytes(i) + kLine, 0xAB).data();
      outputs[i] = data + -uintptr_t(data) % kLine;
    }
    layer->run({.x = x.data(),
                .dtype = dtype,
                .rows = rows,
                .outputs = outputs,
                .out_dtype = dtype,
                .routing = {.ids = ids.data(), .weights = weights.data(), .top_k = top_k}});
    uint64_t digest = 0;
    for (int i = 0; i < layer->op().outputs(); ++i) {
      for (size_t at = 0; at <= bytes(i); ++at) digest = digest * 257 + static_cast<uint8_t*>(outputs[i])[at];
    }
    return digest;
  }

 private:
  void draw_routing(Random& random, int routed_experts) {
    top_k = random.below(3);
    weights = random.floats(rows * top_k, 0, 3);
    for (int slot = 0; slot < rows * top_k; ++slot) ids.push_back(random.below(routed_experts + 1) - 1);
  }

  void draw_row(Random& random, int ic, bool has_outliers) {
    // From kFirstWithOutliers on, a higher style has fewer outliers.
    enum { kZeros = 0, kTiny = 1, kInfinite = 2, kFirstWithOutliers = 5, kStyles = 24 };
    constexpr uint32_t kInfinityBits = 0x7F800000;
    const int style = random.below(kStyles);
    const int spread = 1 + random.below(6);
    const int exponent = style == kTiny && dtype != Dtype::float16 ? -108 : 1;
    for (int i = 0; i < ic; ++i) {
      uint32_t bits = style == kZeros ? 0 : random.float_bits(exponent, spread);
      if (has_outliers && style >= kFirstWithOutliers && random.below(8 * style) == 0)
        bits = random.float_bits(14, 12);
      if (style == kInfinite && i == ic / 2) bits = kInfinityBits;
      // A float16 has three bits of exponent fewer. Each dtype is then the word's upper bytes.
      if (dtype == Dtype::float16) bits = (bits & 0xC0000000) | (bits << 3 & 0x3FFFFFFF);
      for (int byte = 4 - size_of(dtype); byte < 4; ++byte) x.push_back(uint8_t(bits >> 8 * byte));
    }
  }
};

}  // namespace intelgemm::test
