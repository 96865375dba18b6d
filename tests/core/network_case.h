// A random decoder of one layer with a mixture of experts. It has latent attention with an indexer, or a
// delta rule and then grouped-query attention with sinks.
//
// A released digest depends on the order in which the weights are drawn.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <utility>
#include <vector>

#include "cases.h"
#include "decoder/attention.h"
#include "decoder/delta_rule.h"
#include "decoder/embeddings.h"
#include "decoder/experts.h"
#include "decoder/indexer.h"
#include "decoder/multiplies.h"
#include "decoder/network.h"
#include "decoder/sampler.h"
#include "formats/int8.h"
#include "ops/linear.h"
#include "ops/moe.h"
#include "program/executor.h"

namespace intelgemm::test {

class NetworkCase {
 public:
  // The seed decides the results. `planner` decides only how they are computed.
  NetworkCase(uint64_t seed, const std::shared_ptr<Executor>& executor, const Kernels& kernels,
              Random& planner)
      : seed_(seed), executor_(executor), kernels_(kernels), planner_(planner), random_(seed) {
    add_step<RotaryEmbedding>(std::vector<float>(size_t(cos_sin_.size / 2), 0.25f),
                              /*factors=*/std::vector{1.0f}, /*period=*/1, cos_sin_);
    add_qkv();
    if (is_latent_) {
      add_latent_attention();
    } else {
      add_delta_rule_and_attention();
    }
    add_output_projection();
    add_experts();
    add_embedding_in_front();
    add_head();

    parts_.buffer_widths = {kVocabulary, x_.size,        q_.size,       k_.size,
                            v_.size,     attended_.size, cos_sin_.size, selection_.size};
    parts_.knobs = {.kernels = &kernels, .threads = threads(), .share_bytes = 1 + planner.below(9000)};
    parts_.pass_rows = 1 + planner.below(50);
    network_ = std::make_unique<Network>(executor, parts_);
    for (int i = 0; i < kTokens; ++i) tokens_.push_back(random_.below(kVocabulary));
  }

  // A digest of some draws from the logits, and of all of them. `planner` cuts the tokens into calls.
  uint64_t run(Random& planner) const {
    const std::vector<float> logits = logits_of_all_tokens(planner);
    const SamplerSettings settings = {
        .repetition_penalty = 1.2f, .temperature = 0.8f, .top_k = 500, .top_p = 0.7, .seed = seed_};
    // It takes all the rows as one, so that it has several pieces.
    const std::unique_ptr<Sampler> sampler =
        make_sampler(executor_, parts_.knobs, int(logits.size()), settings);
    uint64_t digest = 0;
    for (int i = 0; i < 8; ++i) digest = digest * 257 + uint64_t(sampler->choose(logits.data(), i));
    const auto* const bytes = reinterpret_cast<const uint8_t*>(logits.data());
    for (size_t at = 0; at < logits.size() * sizeof(float); ++at) digest = digest * 257 + bytes[at];
    return digest;
  }

 private:
  static constexpr int kTokens = 70;
  static constexpr int kHidden = 36;
  static constexpr int kVocabulary = 19;
  static constexpr int kHeads = 5;
  static constexpr int kKeySize = 20;
  static constexpr int kLatentRopeSize = 8;

  std::vector<float> logits_of_all_tokens(Random& planner) const {
    const std::unique_ptr<Cache> cache = network_->new_cache();
    std::vector<float> logits(kTokens * kVocabulary);
    for (int done = 0; done < kTokens;) {
      const int most_rows = done > 50 ? 2 : 40;  // a prompt, and then decode
      const int rows = std::min(1 + planner.below(most_rows), kTokens - done);
      const std::vector<int32_t> tokens(tokens_.begin() + done, tokens_.begin() + done + rows);
      const Continuation continuation = {.cache = cache.get(), .tokens = tokens, .logit_rows = rows};
      const ForwardBatch batch = {.continuations = {continuation},
                                  .logits = logits.data() + done * kVocabulary};
      const std::vector<size_t> failed = network_->run(batch, /*between_passes=*/[] {});
      if (!failed.empty()) std::abort();
      done += rows;
    }
    return logits;
  }

  template <class Kind, class... Arguments>
  void add_step(Arguments&&... arguments) {
    parts_.steps.push_back(std::make_shared<Kind>(std::forward<Arguments>(arguments)...));
  }

  void add_qkv() {
    const OpPtr qkv = random_linear(kHidden, {q_.size, k_.size, v_.size});
    add_step<OpStep>(qkv, normed_hidden(), std::vector{q_, k_, v_}, /*adds=*/false);
  }

  void add_latent_attention() {
    // The start of each query goes into the latent space, and lands in v's buffer.
    std::vector<MatrixPtr> matrices;
    for (int head = 0; head < kHeads; ++head)
      matrices.push_back(random_matrix(value_size_, value_size_, /*only_node=*/0));
    const std::vector<float> factors = random_.floats(kHeads * value_size_, 0, 2);
    const Place q_start = {.buffer = q_.buffer, .size = value_size_, .heads = kHeads, .stride = kKeySize};
    const Place q_rest = {.buffer = q_.buffer,
                          .first = value_size_,
                          .size = kLatentRopeSize,
                          .heads = kHeads,
                          .stride = kKeySize};
    const Place q_latent = in_heads(v_, value_size_);
    add_step<Headwise>(rounding_, matrices, plans(), factors, q_start, q_latent);

    add_step<Indexer>(IndexerSettings{.planes = planes_of(rounding_),
                                      .queries = plain(in_heads(q_, kKeySize)),
                                      .key = plain(k_),
                                      .weights = plain(one_for_each_head_),
                                      .out = selection_});
    add_step<Attention>(AttentionSettings{.planes = planes_of(rounding_),
                                          .scale = 0.5f,
                                          .queries = {.pieces = {q_latent, q_rest}, .operations = {rope()}},
                                          .keys = normed_keys(),
                                          .out = in_heads(attended_, value_size_),
                                          .selection = selection_});
  }

  void add_delta_rule_and_attention() {
    constexpr int kTaps = 3;
    const std::vector<float> sinks = random_.floats(kHeads, 0, 1);
    // It has one key head and many value heads, so it borrows attention's inputs in other roles.
    add_step<DeltaRule>(DeltaSettings{.q = k_,
                                      .k = v_,
                                      .v = q_,
                                      .gates = q_,
                                      .strengths = one_for_each_head_,
                                      .rates = one_for_each_head_,
                                      .out = in_heads(attended_, value_size_),
                                      .key_size = kKeySize,
                                      .taps = kTaps,
                                      .convolution = random_.floats(kTaps * (2 * kKeySize + q_.size), -2, 1),
                                      .decay_factors = std::vector(kHeads, -0.05f),
                                      .rate_biases = random_.floats(kHeads, -2, 1),
                                      .norm = random_norm(value_size_)});
    add_output_projection();
    add_step<Attention>(
        AttentionSettings{.planes = planes_of(rounding_),
                          .window = 40,
                          .scale = 0.5f,
                          .queries = {.pieces = {in_heads(q_, kKeySize)}, .operations = {rope()}},
                          .keys = normed_keys(),
                          .values = plain(v_),
                          .out = in_heads(attended_, value_size_),
                          .sinks = sinks});
  }

  void add_output_projection() {
    add_step<OpStep>(random_linear(attended_.size, {kHidden}), plain(attended_), std::vector{x_},
                     /*adds=*/true);
  }

  void add_experts() {
    constexpr int kExperts = 4;
    constexpr int kInner = 20;
    std::vector<MlpWeights> experts;
    for (int i = 0; i < kExperts + 1; ++i) {  // the last is shared
      const MatrixPtr gate = random_matrix(kHidden, kInner);
      const MatrixPtr up = random_matrix(kHidden, kInner);
      const MatrixPtr down = random_matrix(kInner, kHidden);
      experts.emplace_back(gate, up, down, Gating{.activation = Activation::silu});
    }
    const int logits = is_precise_ ? kExperts + 1 : kExperts;  // a further one weighs the shared expert
    const Router router = {.logits = random_linear(kHidden, {logits, logits}),
                           .is_sigmoid = is_latent_,
                           .bias = random_.floats(kExperts, -3, 2),
                           .expert_groups = 2,
                           .kept_groups = is_latent_ ? 1 : 2,
                           .top_k = 2,
                           .normalizes = true,
                           .scales = random_.floats(kExperts, 0, 1)};
    const auto moe =
        std::make_shared<Moe>(rounding_, experts, plans(), std::vector{plans()}, std::vector{plans()});
    add_step<Experts>(router, moe, normed_hidden(), /*router_input=*/plain(x_), x_, /*adds=*/true);
  }

  void add_embedding_in_front() {
    embedding_ = random_.floats(kVocabulary * kHidden, 0, 3);
    const ConstView table = {.data = reinterpret_cast<const uint8_t*>(embedding_.data()),
                             .stride = kHidden * kFloatBytes,
                             .rows = kVocabulary,
                             .columns = kHidden,
                             .dtype = Dtype::float32};
    parts_.steps.insert(parts_.steps.begin(), std::make_shared<TokenEmbedding>(table, x_));
  }

  void add_head() {
    const Formula input = normed_hidden();
    const Place logits = {.buffer = kLogitsBuffer, .size = kVocabulary};
    add_step<OpStep>(random_linear(kHidden, {kVocabulary}), input, std::vector{logits}, /*adds=*/false);
  }

  static Place in_heads(const Place& row, int size) {
    return {.buffer = row.buffer, .size = size, .heads = row.size / size, .stride = size};
  }
  static Formula plain(const Place& place) { return {.pieces = {place}}; }

  Operation rope() const {
    return {.kind = is_latent_ ? Operation::Kind::rope_neighbours : Operation::Kind::rope,
            .first = kKeySize - cos_sin_.size,
            .operand = cos_sin_};
  }
  Norm random_norm(int size) { return {.weights = random_.floats(size, 0, 1), .epsilon = 1e-5f}; }
  Operation norm(int size) { return {.kind = Operation::Kind::norm, .norm = random_norm(size)}; }
  Formula normed_hidden() { return {.pieces = {x_}, .operations = {norm(kHidden)}}; }
  Formula normed_keys() { return {.pieces = {k_}, .operations = {norm(value_size_), rope()}}; }

  int threads() const { return int(executor_->config().cpus.size()); }
  KnobTablePtr plans() { return random_knobs(planner_, kernels_, threads()); }

  MatrixPtr random_matrix(int ic, int oc, int only_node = -1) {
    std::vector<int8_t> values(size_t(ic * oc));
    for (int8_t& value : values) value = int8_t(random_.below(256));
    const Placement placement = {
        .node_ends = executor_->config().node_ends, .homes = executor_->homes(), .only_node = only_node};
    auto matrix = std::make_shared<Matrix>(kInt8, oc, ic, /*bias=*/nullptr, placement);
    matrix->pack({values.data()}, random_.floats(oc, -9, 2).data());
    return matrix;
  }

  OpPtr random_linear(int ic, const std::vector<int>& ocs) {
    std::vector<MatrixPtr> matrices;
    for (int oc : ocs) matrices.push_back(random_matrix(ic, oc));
    return std::make_shared<Linear>(rounding_, matrices, plans());
  }

  const uint64_t seed_;
  const std::shared_ptr<Executor> executor_;
  const Kernels& kernels_;
  Random& planner_;  // only while it is built
  Random random_;

  const bool is_latent_ = seed_ % 2 == 1;
  const bool is_precise_ = seed_ % 4 < 2;
  const Rounding rounding_ = is_precise_ ? Rounding::int8x2 : Rounding::int8_plus;
  const int value_size_ = is_latent_ ? kKeySize - kLatentRopeSize : kKeySize;

  const Place x_ = {.buffer = 1, .size = kHidden};
  const Place q_ = {.buffer = 2, .size = kHeads * kKeySize};
  const Place k_ = {.buffer = 3, .size = kKeySize};
  const Place v_ = {.buffer = 4, .size = is_latent_ ? kHeads * value_size_ : value_size_};
  const Place attended_ = {.buffer = 5, .size = kHeads * value_size_};
  const Place cos_sin_ = {.buffer = 6, .size = is_latent_ ? kLatentRopeSize : kKeySize};
  const Place selection_ = {.buffer = 7, .size = 30};
  const Place one_for_each_head_ = {.buffer = q_.buffer, .size = kHeads};

  std::vector<float> embedding_;
  std::vector<int32_t> tokens_;
  NetworkParts parts_;
  std::unique_ptr<Network> network_;  // last, so that it ends the look-ahead before the weights are freed
};

}  // namespace intelgemm::test
