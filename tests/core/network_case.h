// A random decoder of one layer with a mixture of experts. It has latent attention with an indexer, or a
// delta rule and then grouped-query attention with sinks.
#pragma once

#include "cases.h"
#include "decoder/attention.h"
#include "decoder/delta_rule.h"
#include "decoder/embeddings.h"
#include "decoder/experts.h"
#include "decoder/indexer.h"
#include "decoder/multiplies.h"
#include "decoder/network.h"

namespace intelgemm::test {

class NetworkCase {
 public:
  NetworkCase(uint64_t seed, const std::shared_ptr<Executor>& executor, const Kernels& kernels,
              Random& planner) {
    constexpr int kHeads = 5, kKey = 20, kTurned = 8, kExperts = 4;
    Random random(seed);
    const bool is_latent = seed % 2, is_precise = seed % 4 < 2;
    const Rounding rounding = is_precise ? Rounding::int8x2 : Rounding::int8_plus;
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
      return std::make_shared<Linear>(rounding, matrices, plans());
    };
    auto norm = [&](int size) {
      return Operation{Operation::Kind::norm, 0, 0, {}, {random.floats(size, 0, 1), 1e-5f}};
    };
    auto in_heads = [](const Place& row, int size) {
      return Place{row.buffer, 0, size, row.size / size, size};
    };

    const Place x{1, 0, kHidden}, q{2, 0, kHeads * kKey}, k{3, 0, kKey};
    const Place v{4, 0, is_latent ? kHeads * value : value}, attended{5, 0, kHeads * value};
    const Place turns{6, 0, is_latent ? kTurned : kKey}, selection{7, 0, 30}, each_head{q.buffer, 0, kHeads};
    NetworkParts parts{};
    parts.steps.push_back(
        std::make_shared<RotaryEmbedding>(std::vector<float>(size_t(turns.size / 2), 0.25f), 1.0f, turns));
    const OpPtr qkv = linear(kHidden, {q.size, k.size, v.size});
    parts.steps.push_back(
        std::make_shared<OpStep>(qkv, Formula{{x}, {norm(kHidden)}}, std::vector{q, k, v}, false));
    const Operation rope{is_latent ? Operation::Kind::rope_neighbours : Operation::Kind::rope,
                         kKey - turns.size, 0, turns};
    AttentionSettings attention{planes_of(rounding),      40, 0.5f, {{in_heads(q, kKey)}, {rope}}, {}, {{v}},
                                in_heads(attended, value)};
    if (is_latent) {
      std::vector<MatrixPtr> heads(kHeads);
      for (MatrixPtr& head : heads) head = matrix(value, value, 0);
      const Place plain{q.buffer, 0, value, kHeads, kKey}, turning{q.buffer, value, kTurned, kHeads, kKey};
      parts.steps.push_back(std::make_shared<Headwise>(
          rounding, heads, plans(), random.floats(kHeads * value, 0, 2), plain, in_heads(v, value)));
      attention.window = kMaxPositions;
      attention.queries.pieces = {in_heads(v, value), turning};
      attention.values = {};
      attention.selection = selection;
      parts.steps.push_back(std::make_shared<Indexer>(
          IndexerSettings{attention.planes, {{in_heads(q, kKey)}}, {{k}}, {{each_head}}, selection}));
    } else {
      constexpr int kTaps = 3;
      attention.sinks = random.floats(kHeads, 0, 1);
      parts.steps.push_back(
          std::make_shared<DeltaRule>(DeltaSettings{k,
                                                    v,
                                                    q,
                                                    q,
                                                    each_head,
                                                    each_head,
                                                    in_heads(attended, value),
                                                    kKey,
                                                    false,
                                                    kTaps,
                                                    random.floats(kTaps * (2 * kKey + q.size), -2, 1),
                                                    std::vector(kHeads, -0.05f),
                                                    random.floats(kHeads, -2, 1),
                                                    {random.floats(value, 0, 1), 1e-5f}}));
      parts.steps.push_back(std::make_shared<OpStep>(linear(attended.size, {kHidden}), Formula{{attended}},
                                                     std::vector{x}, true));
    }
    attention.keys = {{k}, {norm(value), rope}};
    parts.steps.push_back(std::make_shared<Attention>(attention));
    parts.steps.push_back(std::make_shared<OpStep>(linear(attended.size, {kHidden}), Formula{{attended}},
                                                   std::vector{x}, true));
    std::vector<MlpWeights> experts;
    for (int i = 0; i <= kExperts; ++i) {
      const MatrixPtr gate = matrix(kHidden, 20), up = matrix(kHidden, 20), down = matrix(20, kHidden);
      experts.emplace_back(gate, up, down, Gating{Activation::silu});
    }
    const Router router{linear(kHidden, {kExperts + is_precise, kExperts + is_precise}),
                        is_latent,
                        random.floats(kExperts, -3, 2),
                        2,
                        1 + !is_latent,
                        2,
                        true,
                        random.floats(kExperts, 0, 1)};
    const auto moe =
        std::make_shared<Moe>(rounding, experts, plans(), std::vector{plans()}, std::vector{plans()});
    parts.steps.push_back(std::make_shared<Experts>(
        router, moe, std::vector{Formula{{x}, {norm(kHidden)}}, Formula{{x}}}, x, true));
    embedding_ = random.floats(kVocabulary * kHidden, 0, 3);
    const ConstView table{reinterpret_cast<const uint8_t*>(embedding_.data()), 4 * kHidden, kVocabulary,
                          kHidden, Dtype::float32};
    parts.steps.insert(parts.steps.begin(), std::make_shared<TokenEmbedding>(table, x));
    const Formula last{{x}, {norm(kHidden)}};
    const std::vector<Place> logits{{kLogitsBuffer, 0, kVocabulary}};
    parts.steps.push_back(std::make_shared<OpStep>(linear(kHidden, {kVocabulary}), last, logits, false));
    parts.buffer_widths = {kVocabulary, kHidden,       q.size,     k.size,
                           v.size,      attended.size, turns.size, selection.size};
    parts.knobs = {&kernels, threads, 1 + planner.below(9000)};
    parts.pass_rows = 1 + planner.below(50);
    network_ = std::make_unique<Network>(executor, parts);
    sampler_.emplace(executor, parts.knobs, kTokens * kVocabulary,
                     SamplerSettings{1.2f, 0.8f, 500, 0.7, seed});
    for (int i = 0; i < kTokens; ++i) tokens_.push_back(random.below(kVocabulary));
  }

  // A digest of all the logits, and of some draws from them. `planner` cuts the tokens into calls.
  uint64_t run(Random& planner) const {
    const std::unique_ptr<Cache> cache = network_->new_cache();
    std::vector<float> logits(tokens_.size() * kVocabulary);
    for (int done = 0, rows; done < int(tokens_.size()); done += rows) {
      rows = std::min(1 + planner.below(done > 50 ? 2 : 40), int(tokens_.size()) - done);
      const std::vector<int32_t> some(tokens_.begin() + done, tokens_.begin() + done + rows);
      const Request request{{{cache.get(), some, rows}}, logits.data() + done * kVocabulary};
      if (!network_->run(request, [] {}).empty()) std::abort();
    }
    uint64_t digest = 0;
    Sampler sampler = *sampler_;
    for (int i = 0; i < 8; ++i) digest = digest * 257 + uint64_t(sampler.choose(logits.data()));
    for (size_t at = 0; at < logits.size() * sizeof(float); ++at)
      digest = digest * 257 + reinterpret_cast<uint8_t*>(logits.data())[at];
    return digest;
  }

 private:
  static constexpr int kTokens = 70, kHidden = 36, kVocabulary = 19;
  std::vector<float> embedding_;
  std::vector<int32_t> tokens_;
  std::unique_ptr<Network> network_;
  std::optional<Sampler> sampler_;
};

}  // namespace intelgemm::test
