// A cache is the states of all the steps, for one sequence.
//
// A state may drop what the next token does not need, as a window does. To go back further than that allows,
// the cache goes back to an earlier length that every state still has, and the tokens since then are run
// again. It keeps a few such lengths on purpose: that before the last call, and the latest *snapshots*.
#pragma once

#include <algorithm>
#include <utility>

#include "decoder/state.h"

namespace intelgemm {

class Cache {
 public:
  // There is an entry for each step, which is null if the step remembers nothing.
  explicit Cache(std::vector<std::unique_ptr<State>> states) : states_(std::move(states)) {}
  Cache(const Cache& other) : kept_(other.kept_) {
    for (const std::unique_ptr<State>& state : other.states_)
      states_.push_back(state ? state->fork() : nullptr);
  }

  const State& state_of(size_t step) const { return *states_[step]; }
  template <class Visit>
  void for_each_state(Visit&& visit) const {
    for (const std::unique_ptr<State>& state : states_) {
      if (state) visit(*state);
    }
  }
  // The tokens that the states hold.
  int length() const { return kept_[kNow]; }
  int64_t bytes() const {
    int64_t total = 0;
    for_each_state([&](const State& state) { total += state.bytes(); });
    return total;
  }

  // Says that the sequence has `wanted` tokens, as each call must do first. Returns how many of them it
  // holds.
  int truncate(int wanted) {
    const int before = std::max(length(), std::exchange(kept_[kBeforeCall], wanted));
    for (int& kept : kept_) kept = std::min(kept, wanted);
    if (wanted >= before) return length();
    // One state's going back may take another to a length that it lacks.
    for (int tried = -1; std::exchange(tried, length()) != length();)
      for_each_state([&](const State& state) { kept_[kNow] = state.resumable(length()); });
    free_the_rest();
    return length();
  }
  void snapshot(int at) {
    if (at != kept_[kLastSnapshot]) kept_[kOlderSnapshot] = std::exchange(kept_[kLastSnapshot], at);
  }

  // These three are for the next `count` tokens. See State.
  int64_t missing_bytes(int count, int at_once) const {
    int64_t total = 0;
    for_each_state([&](State& state) { total += state.missing_bytes(length(), length() + count, at_once); });
    return total;
  }
  void reserve(int count) {
    for_each_state([&](State& state) { state.reserve(length(), length() + count); });
  }
  void advance(int count) {
    kept_[kNow] += count;
    if (length() % kBlockKeys < count) free_the_rest();  // once a block is often enough
  }
  // Gives an empty cache made-up states of this length. It goes in steps, so that windows free as they go.
  void fill(int wanted) {
    for (int count; (count = std::min(wanted - length(), 1024)) > 0; advance(count)) reserve(count);
    for_each_state([](State& state) { state.make_up(); });
  }

 private:
  enum { kNow, kBeforeCall, kLastSnapshot, kOlderSnapshot };

  void free_the_rest() {
    for_each_state([&](State& state) { state.keep_only(kept_); });
  }

  std::vector<std::unique_ptr<State>> states_;
  Lengths kept_ = {};
};

}  // namespace intelgemm
