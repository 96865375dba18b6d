// A *cache* is the states of all the steps, for one sequence.
//
// A state may drop what the next token does not need, as a window does. To go back further than that allows,
// the cache goes back to an earlier length that every state still has, and the tokens since then are run
// again. It keeps a few such lengths on purpose: that before the last call, and the latest *snapshots*.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "decoder/state.h"

namespace intelgemm {

class Cache {
 public:
  // There is an entry for each step, which is empty if the step remembers nothing.
  explicit Cache(std::vector<std::optional<State>> states);

  const State& state_of(size_t step) const { return *states_[step]; }
  // The tokens that the states hold.
  int length() const { return length_; }

  // Says that the sequence has `wanted` tokens, as each call must do first. Returns how many it holds.
  int truncate(int wanted);
  // The longest length, up to `wanted`, from which it can go on without running any token again.
  int resumable(int wanted) const;
  // Keeps this length resumable, until two further snapshots have been taken.
  void snapshot(int length);

  // Makes room for the next `count` tokens.
  void reserve(int count);
  // Says that those tokens have been written.
  void advance(int count);
  // Gives an empty cache this length, with noise for states.
  void fill(int length);

  // These add up what the functions of the same names say for each state.
  int64_t bytes() const;
  int64_t bytes_beside(const Cache& other) const;       // `other` is of the same network
  int64_t missing_bytes(int count, int at_once) const;  // for the next `count` tokens
  int64_t most_bytes(int length, int at_once) const;
  // The resident bytes on each node.
  std::map<int, int64_t> placement() const;

 private:
  void free_unneeded_blocks();

  std::vector<std::optional<State>> states_;
  int length_ = 0;
  int length_before_call_ = 0;
  int last_snapshot_ = 0;
  int older_snapshot_ = 0;
};

}  // namespace intelgemm
