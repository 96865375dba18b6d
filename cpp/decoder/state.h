// A *state* is what one step remembers of one sequence, such as a layer's keys and values. It has a *block*
// for each kBlockKeys positions. A copy shares the blocks, until one is about to be written.
//
// Blocks are grouped into *sections*. Attention sums each section alone, and then merges the sums in order.
// So threads can take different sections, and the bits do not depend on who took which. The first 32 sections
// are one block each. After that, each doubling of the position has 16, which keeps the merging short at any
// length. A section of one key head lies on the node whose threads read it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <numeric>
#include <vector>

#include "base/assert.h"
#include "kernels/kernels.h"
#include "runtime/arena.h"

namespace intelgemm {

class Executor;

constexpr int kMaxPositions = 1 << 24;
constexpr int kUndoTokens = 16;  // going back this far never runs anything again

// The lengths of a sequence from which it must be able to go on, in any order.
using KeptLengths = std::array<int, 4>;

// A *section* is a run of blocks that attention sums alone, before it merges the sections in order. They are
// fixed by position, so the bits do not depend on who sums which. The first 32 are one block each, and
// then their length doubles after every 16.
inline int section_of(int block) {
  if (block < 32) return block;
  const int highest_bit = 31 - __builtin_clz(unsigned(block));
  const int doublings = highest_bit - 4;  // its section has 2^doublings blocks
  return 16 * doublings + (block >> doublings);
}

inline int first_block_of(int section) {
  if (section < 32) return section;
  const int doublings = section / 16 - 1;
  return (16 + section % 16) << doublings;
}

struct StateShape {
  int heads = 0;
  int window = kMaxPositions;  // the positions that a query sees, its own included
  int64_t block_bytes = 0;     // of one head
  // Each block then starts with a summary of all the blocks before it, as in delta_rule.h. So a long pass
  // stores only its first and last blocks, and a head stays on one node.
  bool is_recurrent = false;

  bool has_window() const { return window < kMaxPositions; }
  int first_block_seen(int position) const { return std::max(position + 1 - window, 0) / kBlockKeys; }

  // The nodes form as many equal *clusters* as can take whole heads evenly. Neighbouring nodes share a
  // socket, so that keeps a prompt's reads within one. A head's sections go round the nodes of its cluster.
  int clusters(int nodes) const { return is_recurrent ? nodes : std::gcd(heads, nodes); }
  int cluster_of(int head, int nodes) const { return head * clusters(nodes) / heads; }
  bool keeps_heads_whole(int nodes) const { return clusters(nodes) == nodes; }
  int node_of(int head, int section, int nodes) const {
    const int size = nodes / clusters(nodes);
    return cluster_of(head, nodes) * size + (head + section) % size;
  }

  bool operator==(const StateShape& other) const {
    return heads == other.heads && window == other.window && block_bytes == other.block_bytes &&
           is_recurrent == other.is_recurrent;
  }
};

// A state does not know its sequence's length. Whatever lies beyond that is never read as a key or a value.
class State {
 public:
  State(std::shared_ptr<const Executor> executor, const StateShape& shape);

  bool holds(int index) const { return blocks_[index] != nullptr; }
  uint8_t* block(int head, int index) const {
    INTELGEMM_ASSERT(blocks_.at(size_t(index)));
    return addresses_[size_t(index) * size_t(shape_.heads) + size_t(head)];
  }

  // Makes the positions [begin, end) writable: it allocates their blocks, and copies those that are shared.
  void reserve(int begin, int end);
  // Frees what it does not need to go on from one of these lengths, or from up to kUndoTokens before one.
  void keep_only(const KeptLengths& lengths);
  // The longest length, up to this one, from which it still has all that it needs to go on.
  int resumable(int length) const;
  // Overwrites its unshared blocks, so that a benchmark of a long context needs no prompt.
  void fill_with_noise();

  // The memory of the blocks that it holds.
  int64_t bytes() const;
  // The memory of the blocks that it does not share with `other`, a state of the same step.
  int64_t bytes_beside(const State& other) const;
  // The most that it grows by if the positions [begin, end) are written `at_once` at a time.
  int64_t missing_bytes(int begin, int end, int at_once) const;
  // The most that it ever holds on its way to this length, with all that it keeps for going back.
  int64_t most_bytes(int length, int at_once) const;
  // Adds its resident bytes to each node's total.
  void count_placement(std::map<int, int64_t>& bytes_on_node) const;

 private:
  using Block = std::vector<Allocation>;  // its parts may lie on different nodes

  int64_t bytes_of(int64_t blocks) const { return blocks * shape_.heads * shape_.block_bytes; }
  int most_blocks_in_a_pass(int at_once) const;
  bool is_passed_over(int index, int begin, int end) const;
  bool is_writable(int index) const;
  void make_writable(int index);
  std::shared_ptr<Block> allocate_block(int index) const;

  std::vector<std::shared_ptr<Block>> blocks_;  // null where a window has dropped one
  std::vector<uint8_t*> addresses_;  // [block][head], which spares attention two cache misses a block
  const StateShape shape_;
  const std::shared_ptr<const Executor> executor_;
};

}  // namespace intelgemm
