// Predicts which layer will be called next. Decode calls the same layers in the same order for every
// token, so the layer that followed the last time will most likely follow again.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <vector>

#include "runtime/lines.h"
#include "runtime/lookahead.h"

namespace intelgemm {

// The objects that a call reads before it gets to its weights, such as the layer and its slabs. They are
// worth prefetching, since a model's weights have pushed them out of the caches since the last token.
using CallObjects = std::array<Lines, 4>;

// What came after a layer the last time. Each layer holds its own, so reading it costs no further miss.
struct Prediction {
  static constexpr int kFewSpans = 3;  // a slab for each of a socket's nodes

  const Prediction* next = nullptr;  // identifies the next layer, which may be gone, so it is only compared
  uint64_t era = 0;                  // see Predictor::forget
  bool repeated = false;             // the same layer came next the last two times
  CallObjects objects;
  Lookahead weights;
  // One of these holds the spans of `weights`.
  Span few_spans[kFewSpans];
  std::vector<Span> many_spans;

  void copy_weights(const Lookahead& next_weights) {
    Span* spans = few_spans;
    if (next_weights.count > kFewSpans) {
      many_spans.resize(size_t(next_weights.count));
      spans = many_spans.data();
    }
    std::copy_n(next_weights.spans, next_weights.count, spans);
    weights = next_weights;
    weights.spans = spans;
    weights.next = nullptr;
  }
};

class Predictor {
 public:
  // Notes that the layer which holds `current` runs now, and starts with `weights`. Returns whether `current`
  // can be trusted. That needs the same next layer twice in a row, so a random order loads nothing.
  bool visit(Prediction& current, const CallObjects& objects, const Lookahead* weights) {
    if (previous_) {
      previous_->repeated = previous_->next == &current && previous_->era == era_;
      previous_->next = &current;
      previous_->era = era_;
      previous_->objects = objects;
      previous_->weights.count = 0;
      if (weights && previous_->repeated) previous_->copy_weights(*weights);
    }
    previous_ = &current;
    return current.repeated && current.era == era_ && current.next != &current;
  }

  // For when a layer is freed. Any prediction may point to it, so a new era starts, and predictions from
  // an earlier era do not count. They are learnt again within two tokens.
  void forget() {
    previous_ = nullptr;
    era_ = new_era();
  }

 private:
  // Never reused, not even by the Predictor that replaces this one after a fork.
  static uint64_t new_era() {
    static std::atomic<uint64_t> eras{0};
    return ++eras;
  }

  Prediction* previous_ = nullptr;
  uint64_t era_ = new_era();
};

}  // namespace intelgemm
