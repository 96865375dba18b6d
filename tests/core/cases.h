// Random layers of every type, with their inputs, under random plans.
#pragma once

#include <sched.h>

#include <cstring>

#include "formats/groups.h"
#include "formats/int8.h"
#include "ops/layer.h"
#include "ops/linear.h"
#include "ops/moe.h"

namespace intelgemm::test {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed * 0x9E3779B97F4A7C15 + 1) {}
  uint32_t bits() { return uint32_t((state_ = state_ * 6364136223846793005 + 1442695040888963407) >> 32); }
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

// The first thread is alone on its node.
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
  config.lookahead_bytes = 1 << 20, config.crowded = threads > CPU_COUNT(&allowed);
  return std::make_shared<Executor>(config, std::vector<Home>(config.node_ends.size()), true);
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
  return std::make_shared<KnobTable>(std::vector<KnobTable::Entry>{{0, knobs}});
}

constexpr uint64_t kFirstGroupedSeed = 1'000'000;  // from here on, most matrices have groups
constexpr uint64_t kFirstOutlierSeed = 2'000'000;  // and from here half do, and rows have outliers

constexpr int kReleasedGroupedFormats = 5;  // the digests stay when a format is added

// Only the low bits of `values` count.
inline std::shared_ptr<Matrix> grouped_matrix(Random& random, std::vector<int8_t>& values,
                                              const std::vector<float>& scale, const float* bias,
                                              const Placement& placement) {
  const auto id = FormatId(kFirstGroupedId + random.below(kReleasedGroupedFormats));
  const int group_size = 32 << random.below(3), ic = int(values.size() / scale.size());
  const Format& format = *grouped_format(id, group_size, random.below(2) && !kTraits[id].has_table);
  std::vector<int16_t> factors(2 * scale.size() * size_t(format.groups(ic)));
  for (int16_t& factor : factors) factor = int16_t(random.below(65535) - 32767);
  std::vector<int32_t> order(random.below(4) == 0 ? size_t(ic) : 0);
  for (int32_t& column : order) column = random.below(ic);
  auto made = std::make_shared<Matrix>(format, scale.size(), ic, bias, placement, order);
  made->pack({values.data(), factors.data(), factors.data() + factors.size() / 2}, scale.data());
  return made;
}

// Each statement draws at most once from `seed`'s generator, since compilers order arguments differently.
struct Case {
  std::shared_ptr<Layer> layer;
  Dtype dtype;
  int rows, top_k = 0;
  std::vector<uint8_t> x;
  std::vector<int64_t> ids;
  std::vector<float> weights;

  Case(uint64_t seed, const std::shared_ptr<Executor>& executor, const Kernels& kernels, Random& planner) {
    Random random(seed);
    const int kind = random.below(8);
    const bool has_outliers = seed >= kFirstOutlierSeed;
    const Rounding rounding = has_outliers ? Rounding::int8_plus : Rounding(random.below(2));
    const bool is_long = seed % 16 == 0;  // past the quantizer's first piece
    const int ic = 1 + random.below(kind < 6 ? 260 : 90) + (is_long ? 1024 : 0);
    const int oc = random.below(6) ? 1 + random.below(is_long ? 70 : 140) : 64;
    rows = 1 + random.below(seed % 4 == 1 ? 40 : 6), dtype = Dtype(random.below(3));
    const int scale_top = seed % 7 == 3 ? -130 : seed % 7 == 5 ? -22 : -8;  // towards denormal results

    auto plans = [&] { return random_knobs(planner, kernels, int(executor->config().cpus.size())); };
    auto matrix = [&](int in, int out) {
      std::vector<int8_t> values(size_t(in * out));
      const bool extreme = random.below(6) == 0;
      for (int8_t& value : values) value = int8_t(extreme ? 127 + random.below(2) : random.below(256));
      const std::vector<float> scale = random.floats(out, scale_top, 4), bias = random.floats(out, 0, 4);
      const Placement placement{executor->config().node_ends, executor->homes(), executor->number_matrix()};
      const float* const own_bias = random.below(2) ? bias.data() : nullptr;
      if (seed >= kFirstGroupedSeed && random.below(has_outliers ? 2 : 5) > 0)
        return grouped_matrix(random, values, scale, own_bias, placement);
      const bool is_rotated = has_outliers && random.below(2);
      auto made =
          std::make_shared<Matrix>(kInt8, out, in, own_bias, placement, std::vector<int32_t>{}, is_rotated);
      made->pack({values.data()}, scale.data());
      return made;
    };
    auto expert = [&] {
      const int width = 1 + random.below(40);
      const auto gate = matrix(ic, width), up = matrix(ic, width), down = matrix(width, oc);
      return MlpWeights(gate, up, down, {Activation(random.below(has_outliers ? 5 : 3)), 1.7f, 3.0f});
    };
    OpPtr op;
    if (kind < 6) {
      std::vector<MatrixPtr> matrices = {matrix(ic, oc)};
      if (kind == 0) matrices.push_back(matrix(ic, 17));
      op = std::make_shared<Linear>(rounding, matrices, plans());
    } else if (kind == 6) {
      op = std::make_shared<GatedMlp>(rounding, expert(), plans(), plans());
    } else {
      const bool has_shared = random.below(2);
      const std::vector<MlpWeights> experts = {expert(), expert(), expert()};
      op = std::make_shared<Moe>(rounding, experts, has_shared ? plans() : nullptr, std::vector{plans()},
                                 std::vector{plans()});
      top_k = random.below(3), weights = random.floats(rows * top_k, 0, 3);
      for (int i = 0; i < rows * top_k; ++i) ids.push_back(random.below(4 - has_shared) - 1);
    }
    layer = std::make_shared<Layer>(executor, op);
    for (int row = 0; row < rows; ++row) add_row(random, ic, has_outliers);
  }

  // A digest of the outputs, which start on a cache line so that streaming stores are used.
  uint64_t run() const {
    std::vector<std::vector<uint8_t>> buffers;
    void* outputs[2];
    auto bytes = [&](int i) { return size_t(rows * layer->op().oc(i) * size_of(dtype)); };
    for (int i = 0; i < layer->op().outputs(); ++i) {
      uint8_t* data = buffers.emplace_back(bytes(i) + kLine, 0xAB).data();
      outputs[i] = data + -uintptr_t(data) % kLine;
    }
    layer->run({x.data(), dtype, rows, outputs, dtype, {ids.data(), weights.data(), top_k}});
    uint64_t digest = 0;
    for (int i = 0; i < layer->op().outputs(); ++i) {
      for (size_t at = 0; at <= bytes(i); ++at) digest = digest * 257 + static_cast<uint8_t*>(outputs[i])[at];
    }
    return digest;
  }

 private:
  void add_row(Random& random, int ic, bool has_outliers) {
    const int style = random.below(24), spread = 1 + random.below(6);
    for (int i = 0; i < ic; ++i) {
      uint32_t bits =
          style == 0 ? 0 : random.float_bits(style == 1 && dtype != Dtype::float16 ? -108 : 1, spread);
      if (has_outliers && style > 4 && random.below(8 * style) == 0) bits = random.float_bits(14, 12);
      if (style == 2 && i == ic / 2) bits = 0x7F800000;
      if (dtype == Dtype::float16) bits = (bits & 0xC0000000) | (bits << 3 & 0x3FFFFFFF);
      for (int byte = 4 - size_of(dtype); byte < 4; ++byte) x.push_back(uint8_t(bits >> 8 * byte));
    }
  }
};

}  // namespace intelgemm::test
