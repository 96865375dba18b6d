// A random decoder of one layer, with latent or grouped-query attention and a mixture of experts.
#pragma once

#include "cases.h"
#include "decoder/attention.h"
#include "decoder/experts.h"
#include "decoder/headwise.h"
#include "decoder/network.h"

namespace intelgemm::test {

class NetworkCase {
 public:
  NetworkCase(uint64_t seed, const std::shared_ptr<Executor>& executor, const Kernels& kernels,
              Random& planner) {
    constexpr int kHeads = 3, kKey = 20, kTurned = 8, kExperts = 4;
    Random random(seed);
    const bool is_latent = seed % 2;
    const int threads = int(executor->config().cpus.size()), value = is_latent ? kKey - kTurned : kKey;
    auto plans = [&] { return random_knobs(planner, kernels, threads); };
    auto matrix = [&](int ic, int oc, int only_node = -1) -> MatrixPtr {
      std::vector<int8_t> values(size_t(ic * oc));
      for (int8_t& each : values) each = int8_t(random.below(256));
      const Placement placement{executor->config().node_ends, executor->homes(), 0, only_node};
      auto made = std::make_shared<Matrix>(kInt8, oc, ic, nullptr, placement);
      made->pack({values.data()}, random.floats(oc, -9, 2).data());
      return made;
    };
    auto linear = [&](int ic, std::vector<int> ocs) {
      std::vector<MatrixPtr> matrices;
      for (int oc : ocs) matrices.push_back(matrix(ic, oc));
      return std::make_shared<Linear>(2, matrices, plans());
    };
    auto norm = [&](int size) { return Norm{random.floats(size, 0, 1), 1e-5f}; };

    const Place x{0, 0, kHidden}, q{1, 0, kHeads * kKey}, k{2, 0, kKey};
    const Place v{3, 0, is_latent ? kHeads * value : value}, attended{4, 0, kHeads * value};
    NetworkParts parts{};
    const OpPtr qkv = linear(kHidden, {q.columns, k.columns, v.columns});
    parts.steps.push_back(std::make_shared<OpStep>(qkv, x, norm(kHidden), std::vector{q, k, v}, false));
    if (is_latent) {
      const std::vector<MatrixPtr> heads = {matrix(value, value, 0), matrix(value, value, 0),
                                            matrix(value, value, 0)};
      parts.steps.push_back(
          std::make_shared<Headwise>(2, heads, plans(), random.floats(kHeads * value, 0, 2), q, v));
    }
    const int window = is_latent ? kMaxPositions : 40;
    const Norm none, key_norm = norm(value);
    parts.steps.push_back(std::make_shared<Attention>(
        AttentionSettings{0, kHeads, window, 0.5f, q, k, v, attended, none, key_norm, is_latent}));
    parts.steps.push_back(std::make_shared<OpStep>(linear(attended.columns, {kHidden}), attended, Norm(),
                                                   std::vector{x}, true));
    std::vector<MlpWeights> experts;
    for (int i = 0; i <= kExperts; ++i) {
      const MatrixPtr gate = matrix(kHidden, 20), up = matrix(kHidden, 20), down = matrix(20, kHidden);
      experts.emplace_back(gate, up, down, Activation::silu);
    }
    const Router router{linear(kHidden, {kExperts, kExperts}),
                        is_latent,
                        random.floats(kExperts, -3, 2),
                        2,
                        1 + !is_latent,
                        2,
                        true,
                        1.5f};
    const auto moe = std::make_shared<Moe>(2, experts, plans(), std::vector{plans()}, std::vector{plans()});
    parts.steps.push_back(std::make_shared<Experts>(router, moe, x, norm(kHidden)));
    embedding_ = random.floats(kVocabulary * kHidden, 0, 3);
    parts.embedding = {reinterpret_cast<const uint8_t*>(embedding_.data()), 4 * kHidden, kVocabulary, kHidden,
                       Dtype::float32};
    parts.rotary = {std::vector<float>(is_latent ? kTurned / 2 : kKey / 2, 0.25f), 1.0f};
    parts.cache_shape = {1, 1, kKey, value, is_latent};
    parts.buffer_widths = {kHidden, q.columns, k.columns, v.columns, attended.columns};
    parts.head_norm = norm(kHidden);
    parts.head = linear(kHidden, {kVocabulary});
    parts.knobs = {&kernels, threads, 1 + planner.below(9000)};
    parts.pass_rows = 1 + planner.below(50);
    network_ = std::make_unique<Network>(executor, parts);
    for (int i = 0; i < 70; ++i) tokens_.push_back(random.below(kVocabulary));
  }

  // A digest of all the logits. `planner` cuts the tokens into calls.
  uint64_t run(Random& planner) const {
    const std::unique_ptr<Cache> cache = network_->new_cache();
    std::vector<float> logits(tokens_.size() * kVocabulary);
    for (int done = 0, rows; done < int(tokens_.size()); done += rows) {
      rows = std::min(1 + planner.below(done > 50 ? 2 : 40), int(tokens_.size()) - done);
      const std::vector<int32_t> some(tokens_.begin() + done, tokens_.begin() + done + rows);
      if (!network_->run(
              {{{cache.get(), done, 0, rows}}, some, true, logits.data() + done * kVocabulary, nullptr},
              [] {}))
        std::abort();
    }
    uint64_t digest = 0;
    for (size_t at = 0; at < logits.size() * sizeof(float); ++at)
      digest = digest * 257 + reinterpret_cast<uint8_t*>(logits.data())[at];
    return digest;
  }

 private:
  static constexpr int kHidden = 36, kVocabulary = 19;
  std::vector<float> embedding_;
  std::vector<int32_t> tokens_;
  std::unique_ptr<Network> network_;
};

}  // namespace intelgemm::test
