// Causal attention of one layer. It evaluates the queries and the new keys and values, adds those to each
// sequence's state, and attends. For decode that is one stage, and a second if some head is split among
// threads. A prompt first stores its keys, in a stage of its own, and repacks latent values in another.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "decoder/formula.h"
#include "decoder/key_format.h"
#include "decoder/state.h"
#include "decoder/step.h"

namespace intelgemm {

class Attention;

struct AttentionSettings {
  int planes = 1;
  int window = kMaxPositions;  // the positions that a query sees, its own included
  float scale = 1;             // of the scores
  Formula queries = {};
  Formula keys = {};
  Formula values = {};  // it has no pieces in latent attention
  Place out = {};
  std::vector<float> sinks = {};  // for each query head, a score that joins the softmax and has no value
  // If it has a size, each row sees only the positions that an Indexer has listed there.
  Place selection = {};
  // If set, this earlier step's keys and values are shared, and `window`, `keys` and `values` are unused.
  std::shared_ptr<const Attention> kv_source = {};
  // If that step is another network's, whose caches this one is given, its number there.
  std::optional<size_t> foreign_kv_step = {};
};

class Attention final : public Step {
 public:
  explicit Attention(AttentionSettings settings);

  void append(Program& program, Pass& pass) const override;
  bool follows_sequences() const override { return true; }
  std::optional<StateShape> state_shape() const override;
  int64_t scratch_per_position() const override;

 private:
  const AttentionSchedule& schedule_for(Program& program, Pass& pass) const;

  const AttentionSettings settings_;
  const KeyFormat format_;
  const StateShape shape_;
};

}  // namespace intelgemm
