// Causal attention of one layer. It evaluates the queries and the new keys and values, adds those to each
// sequence's state, and attends. For decode that is one stage, and a second if some head is split among
// threads. A prompt first stores its keys, in a stage of its own, and repacks latent values in another.
#pragma once

#include "decoder/formula.h"

namespace intelgemm {

struct AttentionSettings {
  int planes;
  int window;  // the positions that a query sees, its own included
  float scale;
  Formula queries, keys;
  Formula values;  // it has no pieces in latent attention
  Place out;
  std::vector<float> sinks = {};  // for each query head, a score that joins the softmax and has no value
  // If it has a size, each row sees only the positions that an Indexer has listed there.
  Place selection = {};
  // If set, this is an earlier step, whose keys and values are read in place of any of its own.
  std::shared_ptr<const class Attention> lender = {};
};

class Attention final : public Step {
 public:
  explicit Attention(AttentionSettings settings);
  void append(Program& program, Pass& pass) const override;
  std::optional<KeysShape> state_shape() const override {
    return settings_.lender ? std::nullopt : std::optional(shape_);
  }
  int64_t scratch_per_position() const override { return format_.repacked_bytes() / kBlockKeys; }

 private:
  const AttentionSettings settings_;
  const KeyFormat format_;
  const KeysShape shape_;
};

}  // namespace intelgemm
