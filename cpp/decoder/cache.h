// A cache is the states of all the steps, for one sequence.
//
// A state may drop what the next token does not need, as a window does. To go back further than that allows,
// the cache goes back to an earlier length that every state still has, and the tokens since then are run
// again. It keeps a few such lengths on purpose: that before the last call, and the latest *snapshots*.
#pragma once

#include <functional>

#include "decoder/state.h"

namespace intelgemm {

class Cache {
 public:
  // There is an entry for each step, which is null if the step remembers nothing.
  explicit Cache(std::vector<std::unique_ptr<State>> states) : states_(std::move(states)) {}
  Cache(const Cache& other);

  const std::vector<std::unique_ptr<State>>& states() const { return states_; }
  // The tokens that the states hold.
  int length() const { return length_; }
  int64_t bytes() const;
  void for_each_block(const std::function<void(const Block&)>& visit) const;

  // Says that the sequence has `length` tokens, as each call must do first. Returns how many of them it
  // holds.
  int truncate(int length);
  void snapshot(int length);

  // These three are for the next `count` tokens. See State.
  int64_t missing_bytes(int count, int at_once) const;
  void reserve(int count);
  void advance(int count);

 private:
  template <class Visit>
  void for_each_state(Visit&& visit) const {
    for (const std::unique_ptr<State>& state : states_) {
      if (state) visit(*state);
    }
  }
  void free_the_rest();

  std::vector<std::unique_ptr<State>> states_;
  int length_ = 0, before_call_ = 0, last_snapshot_ = 0, older_snapshot_ = 0;
};

}  // namespace intelgemm
