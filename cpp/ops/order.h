// Learns which layer follows which, since decode repeats its order.
#pragma once

#include <atomic>

#include "runtime/lookahead.h"

namespace intelgemm {

// Kept inside each layer, and by value, so that a guess costs no further cache miss.
struct Successor {
  const Successor* layer = nullptr;  // compared, never followed
  uint64_t era = 0;
  bool repeated = false;
  Lookahead weights;
};

class Order {
 public:
  // Notes that `layer` runs now and starts with `weights`. Returns what should come next, or null.
  // A guess needs the same successor twice running, so a random order loads nothing.
  const Lookahead* visit(Successor& layer, const Lookahead* weights) {
    if (last_) {
      last_->repeated = weights && last_->layer == &layer && last_->era == era_;
      last_->layer = &layer, last_->era = era_;
      if (last_->repeated) last_->weights.assign(*weights);
    }
    last_ = &layer;
    return layer.repeated && layer.era == era_ && layer.layer != &layer ? &layer.weights : nullptr;
  }

  // Any layer may name the freed one, so all guesses are dropped. They are back two steps later.
  void forget() { last_ = nullptr, era_ = fresh_era(); }

 private:
  // Never reused, not even by the Order that replaces this one after a fork.
  static uint64_t fresh_era() {
    static std::atomic<uint64_t> eras{0};
    return ++eras;
  }

  Successor* last_ = nullptr;
  uint64_t era_ = fresh_era();
};

}  // namespace intelgemm
