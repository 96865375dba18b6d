// A *state* is what one step remembers of one sequence, such as a layer's keys and values.
//
// Its memory is in *blocks*, which are counted. A fork shares them, and a shared block is copied only when it
// is about to be written.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/arena.h"

namespace intelgemm {

constexpr int kMaxPositions = 1 << 24;
constexpr int kUndoTokens = 16;  // going back this far never runs anything again

using Lengths = std::array<int, 4>;  // of a sequence, in any order

class State {
 public:
  virtual ~State() = default;
  virtual std::unique_ptr<State> fork() const = 0;

  // The longest length, up to this one, from which it still has all that it needs to go on.
  virtual int resumable(int length) const = 0;
  // Frees what it does not need to go on from one of these lengths, or from up to kUndoTokens before one.
  virtual void keep_only(const Lengths& lengths) = 0;

  // Makes the positions [begin, end) its own to write.
  virtual void reserve(int begin, int end) = 0;
  // The most that it grows by if those positions are written `at_once` at a time.
  virtual int64_t missing_bytes(int begin, int end, int at_once) const = 0;
  virtual int64_t bytes() const = 0;

  // Its resident bytes on each node are added to `totals`.
  virtual void count_placement(std::map<int, int64_t>& totals) const = 0;
  // Fills all that it holds with random values, so that a benchmark of a long context needs no prompt.
  virtual void make_up() = 0;
};

}  // namespace intelgemm
