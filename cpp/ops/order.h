// Learns which layer follows which, since decode repeats its order.
#pragma once

#include <array>
#include <atomic>

#include "runtime/lines.h"
#include "runtime/lookahead.h"

namespace intelgemm {

// What a call reads before its weights: the layer, its slabs and the caller's own object. A model's
// weights have pushed all that out of the caches since the last token.
using Records = std::array<Lines, 3>;

// Kept inside each layer, and by value, so that a guess costs no further cache miss.
struct Successor {
  const Successor* layer = nullptr;  // compared, never followed
  uint64_t era = 0;
  bool repeated = false;
  Records records;
  Lookahead weights;

  // Where the part that most layers use ends: they have a slab on each of a socket's clusters, or fewer.
  static constexpr int kUsualSpans = 3;
  const void* used_end() const { return weights.spans + kUsualSpans; }
};

class Order {
 public:
  // Notes that `layer` runs now and starts with `weights`. Returns whether it knows what comes next.
  // A guess needs the same successor twice running, so a random order loads nothing.
  bool visit(Successor& layer, const Records& records, const Lookahead* weights) {
    if (last_) {
      last_->repeated = last_->layer == &layer && last_->era == era_;
      last_->layer = &layer, last_->era = era_, last_->records = records;
      weights && last_->repeated ? last_->weights.assign(*weights) : void(last_->weights.count = 0);
    }
    last_ = &layer;
    return layer.repeated && layer.era == era_ && layer.layer != &layer;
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
