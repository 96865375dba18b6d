// Causal attention of one layer. It norms and rotates the queries and the new keys, adds the new keys and
// values to each sequence's cache, and attends. For decode that is one stage, and a second if some head is
// split among threads. A prompt first stores its keys, in a stage of its own.
#pragma once

#include "decoder/step.h"

namespace intelgemm {

struct AttentionSettings {
  int layer;
  int heads;   // of queries
  int window;  // the positions that a query sees, its own included
  float scale;
  Place queries, keys, values, out;  // each holds its heads side by side
  Norm query_norm, key_norm;         // of the first values of each head
  // With a latent cache, a query is its head in `values`, and then the last values of its head in `queries`.
  bool is_interleaved;  // the pairs that RoPE turns are neighbours, and not half a head apart
};

class Attention final : public Step {
 public:
  explicit Attention(AttentionSettings settings) : settings_(std::move(settings)) {}
  void append(Program& program, Pass& pass) const override;

 private:
  const AttentionSettings settings_;
};

}  // namespace intelgemm
