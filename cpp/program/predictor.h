// Predicts which layer will be called next. Decode calls the same layers in the same order for every
// token, so the layer that followed the last time will most likely follow again.
#pragma once

#include <array>
#include <atomic>

#include "runtime/lines.h"
#include "runtime/lookahead.h"

namespace intelgemm {

// The objects that a call reads before it gets to its weights, such as the layer and its slabs. They are
// worth prefetching, since a model's weights have pushed them out of the caches since the last token.
using CallObjects = std::array<Lines, 4>;

// What came after a layer the last time. Each layer holds its own, so reading it costs no further miss.
struct Prediction {
  const Prediction* next = nullptr;  // identifies the next layer, which may be gone, so it is only compared
  uint64_t era = 0;                  // see Predictor::forget
  bool repeated = false;             // the same layer came next the last two times
  CallObjects objects;
  Lookahead weights;

  void keep(const Lookahead& next_weights) {
    weights = next_weights;
    weights.next = nullptr;
    if (size_t(weights.count) > std::size(few_spans)) many_spans.resize(size_t(weights.count));
    Span* const spans = size_t(weights.count) > std::size(few_spans) ? many_spans.data() : few_spans;
    weights.spans = spans;
    std::copy_n(next_weights.spans, weights.count, spans);
  }

  Span few_spans[3];  // a slab for each of a socket's nodes
  std::vector<Span> many_spans;
};

class Predictor {
 public:
  // Notes that the layer which holds `own` runs now, and starts with `weights`. Returns whether `own` can
  // be trusted. That needs the same next layer twice in a row, so a random order loads nothing.
  bool visit(Prediction& own, const CallObjects& objects, const Lookahead* weights) {
    if (previous_) {
      previous_->repeated = previous_->next == &own && previous_->era == era_;
      previous_->next = &own;
      previous_->era = era_;
      previous_->objects = objects;
      previous_->weights.count = 0;
      if (weights && previous_->repeated) previous_->keep(*weights);
    }
    previous_ = &own;
    return own.repeated && own.era == era_ && own.next != &own;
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
