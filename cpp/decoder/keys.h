// The state of one layer's attention: a sequence's keys and values, in a block for each kBlockKeys positions.
//
// Blocks are grouped into *sections*. Attention sums each section alone, and then merges the sums in order.
// So threads can take different sections, and the bits do not depend on who took which. The first 32 sections
// are one block each. After that, each doubling of the position has 16, which keeps the merging short at any
// length. A section of one key head lies on the node whose threads read it.
#pragma once

#include "decoder/key_format.h"
#include "decoder/step.h"

namespace intelgemm {

// The section that holds a block, and the first block of a section.
inline int section_of(int block) {
  const int doublings = block < 32 ? 0 : 27 - __builtin_clz(unsigned(block));
  return 16 * doublings + (block >> doublings);
}
inline int first_block_of(int section) {
  return section < 32 ? section : (16 + section % 16) << (section / 16 - 1);
}

struct KeysShape {
  int heads;
  int window;           // the positions that a query sees, its own included
  int64_t block_bytes;  // of one head
  // Each block then starts with a summary of all the blocks before it, as in delta_rule.h. So a long pass
  // stores only its first and last blocks, and a head stays on one node.
  bool is_recurrent = false;

  int first_block_seen(int position) const { return std::max(position + 1 - window, 0) / kBlockKeys; }
  // Nodes take whole heads if that is even. Otherwise a head's sections go round the nodes.
  bool keeps_heads_whole(int nodes) const { return is_recurrent || heads % nodes == 0; }
  int node_of(int head, int section, int nodes) const {
    return keeps_heads_whole(nodes) ? head * nodes / heads : (head + section) % nodes;
  }
  bool operator==(const KeysShape& other) const {
    return heads == other.heads && window == other.window && block_bytes == other.block_bytes;
  }
};

// It does not know the sequence's length. Whatever lies beyond that is never read as a key or a value.
class Keys final : public State {
 public:
  Keys(std::shared_ptr<const Executor> executor, const KeysShape& shape)
      : shape_(shape), executor_(std::move(executor)) {}

  std::unique_ptr<State> fork() const override { return std::make_unique<Keys>(*this); }
  int resumable(int length) const override;
  void keep_only(const Lengths& lengths) override;
  void reserve(int begin, int end) override;
  int64_t missing_bytes(int begin, int end, int at_once) const override;
  int64_t bytes() const override;
  void count_placement(std::map<int, int64_t>& totals) const override;
  void make_up() override;

  bool holds(int index) const { return blocks_[size_t(index)] != nullptr; }
  uint8_t* block(int head, int index) const {
    INTELGEMM_ASSERT(blocks_.at(size_t(index)));
    return addresses_[size_t(index) * size_t(shape_.heads) + size_t(head)];
  }

 private:
  using Block = std::vector<Allocation>;  // its parts may lie on different nodes

  bool owns(int index) const {
    return size_t(index) < blocks_.size() && blocks_[size_t(index)].use_count() == 1;
  }
  bool skips(int index, int begin, int end) const {
    return shape_.is_recurrent && begin <= index * kBlockKeys &&
           index < shape_.first_block_seen(end - kUndoTokens);
  }
  void make_own(int index);

  std::vector<std::shared_ptr<Block>> blocks_;  // null where a window has dropped one
  std::vector<uint8_t*> addresses_;  // [block][head], which spares attention two cache misses a block
  const KeysShape shape_;
  const std::shared_ptr<const Executor> executor_;
};

inline const Keys& keys_in(const Sequence& sequence, size_t step) {
  return static_cast<const Keys&>(sequence.cache->state_of(step));
}

}  // namespace intelgemm
