// A *state* is what one step remembers of one sequence, such as a layer's keys and values. It has a *block*
// for each kBlockKeys positions. A copy shares the blocks, until one is about to be written.
//
// Blocks are grouped into *sections*. Attention sums each section alone, and then merges the sums in order.
// So threads can take different sections, and the bits do not depend on who took which. The first 32 sections
// are one block each. After that, each doubling of the position has 16, which keeps the merging short at any
// length. A section of one key head lies on the node whose threads read it.
#pragma once

#include <random>

#include "decoder/key_format.h"
#include "program/executor.h"

namespace intelgemm {

constexpr int kMaxPositions = 1 << 24;
constexpr int kUndoTokens = 16;      // going back this far never runs anything again
using Lengths = std::array<int, 4>;  // of a sequence, in any order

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

inline int blocks_for(int positions) { return int(ceil_div(positions, kBlockKeys)); }

// It does not know the sequence's length. Whatever lies beyond that is never read as a key or a value.
class State {
 public:
  State(std::shared_ptr<const Executor> executor, const KeysShape& shape)
      : shape_(shape), executor_(std::move(executor)) {}

  // The longest length, up to this one, from which it still has all that it needs to go on.
  int resumable(int length) const {
    if (shape_.window >= kMaxPositions) return length;
    for (int index = blocks_for(length) - 1; index >= shape_.first_block_seen(length); --index)
      if (!blocks_[index]) length = index * kBlockKeys;
    return length;
  }

  // Frees what it does not need to go on from one of these lengths, or from up to kUndoTokens before one.
  // The block of a length's next token stays too, or going back and forth there would allocate every time.
  void keep_only(const Lengths& lengths) {
    auto first_needed = [&](int length) { return shape_.first_block_seen(length - kUndoTokens); };
    auto end_needed = [](int length) { return length > 0 ? length / kBlockKeys + 1 : 0; };
    const int longest = *std::max_element(lengths.begin(), lengths.end());
    blocks_.resize(std::min(blocks_.size(), size_t(end_needed(longest))));
    for (int index = 0; index < std::min(first_needed(longest), int(blocks_.size())); ++index) {
      auto needs_it = [&](int length) { return first_needed(length) <= index && index < end_needed(length); };
      if (std::none_of(lengths.begin(), lengths.end(), needs_it)) blocks_[index].reset();
    }
  }

  // Makes the positions [begin, end) its own to write.
  void reserve(int begin, int end) {
    const size_t count = std::max(blocks_.size(), size_t(blocks_for(end)));
    addresses_.resize(count * size_t(shape_.heads));
    blocks_.resize(count);
    for (int index = begin / kBlockKeys; index < blocks_for(end); ++index) {
      if (skips(index, begin, end)) {
        blocks_[index].reset();
      } else if (!owns(index)) {
        make_own(index);
      }
    }
  }

  // The most that it grows by if those positions are written `at_once` at a time.
  int64_t missing_bytes(int begin, int end, int at_once) const {
    int missing = 0;
    for (int index = begin / kBlockKeys; index < blocks_for(end); ++index) missing += !owns(index);
    return std::min(missing, most_blocks_in_a_pass(at_once)) * shape_.block_bytes * shape_.heads;
  }

  // The most that it ever holds on its way to this length, with all that it keeps for going back.
  int64_t most_bytes(int length, int at_once) const {
    const int64_t for_one_length = blocks_for(shape_.window + kUndoTokens) + 1;
    const int64_t for_going_back = int64_t(Lengths().size() - 1) * for_one_length;
    const int64_t blocks =
        std::min<int64_t>(blocks_for(length), most_blocks_in_a_pass(at_once) + for_going_back);
    return blocks * shape_.block_bytes * shape_.heads;
  }

  int64_t bytes() const {
    const int64_t held = int64_t(blocks_.size()) - std::count(blocks_.begin(), blocks_.end(), nullptr);
    return held * shape_.heads * shape_.block_bytes;
  }

  // Of the blocks that it does not share with `other`, a state of the same step.
  int64_t bytes_beside(const State& other) const {
    int64_t held = 0;
    for (size_t index = 0; index < blocks_.size(); ++index) {
      const bool is_shared = index < other.blocks_.size() && blocks_[index] == other.blocks_[index];
      held += blocks_[index] && !is_shared;
    }
    return held * shape_.heads * shape_.block_bytes;
  }

  void count_placement(std::map<int, int64_t>& totals) const {
    for (const std::shared_ptr<Block>& block : blocks_) {
      if (!block) continue;
      for (const auto& [node, bytes] : placement_of(*block)) totals[node] += bytes;
    }
  }

  // Fills all that it holds with random values, so that a benchmark of a long context needs no prompt.
  void make_up() {
    std::minstd_rand random;
    for (size_t index = 0; index < addresses_.size(); ++index) {
      if (!owns(int(index) / shape_.heads)) continue;
      // Each two bytes are a small, positive bfloat16, in case they are a scale.
      std::generate_n(reinterpret_cast<uint16_t*>(addresses_[index]), shape_.block_bytes / 2,
                      [&] { return uint16_t(0x3B80 + random() % 0x100); });
    }
  }

  bool holds(int index) const { return blocks_[index] != nullptr; }
  uint8_t* block(int head, int index) const {
    INTELGEMM_ASSERT(blocks_.at(size_t(index)));
    return addresses_[size_t(index) * size_t(shape_.heads) + size_t(head)];
  }

 private:
  using Block = std::vector<Allocation>;  // its parts may lie on different nodes

  bool owns(int index) const { return size_t(index) < blocks_.size() && blocks_[index].use_count() == 1; }
  // A recurrent state has the last blocks of the pass before, and those of this one.
  int most_blocks_in_a_pass(int at_once) const {
    return shape_.is_recurrent ? 5 : blocks_for(shape_.window + kUndoTokens + at_once) + 1;
  }
  bool skips(int index, int begin, int end) const {
    return shape_.is_recurrent && begin <= index * kBlockKeys &&
           index < shape_.first_block_seen(end - kUndoTokens);
  }
  // Neighbouring heads on one node share an allocation. Nothing changes until all are made.
  void make_own(int index) {
    const std::vector<Home>& homes = executor_->homes();
    auto node_of = [&](int head) { return shape_.node_of(head, section_of(index), int(homes.size())); };
    auto fresh = std::make_shared<Block>();
    for (int first = 0, end = 1; end <= shape_.heads; ++end) {
      if (end < shape_.heads && node_of(end) == node_of(first)) continue;
      fresh->emplace_back(size_t((end - first) * shape_.block_bytes), homes[node_of(first)]);
      first = end;
    }
    std::shared_ptr<Block>& old = blocks_[index];
    uint8_t** address = &addresses_[size_t(index) * size_t(shape_.heads)];
    for (size_t part = 0; part < fresh->size(); ++part) {
      const Allocation& memory = (*fresh)[part];
      if (old) std::memcpy(memory.data(), (*old)[part].data(), memory.size());
      for (size_t at = 0; at < memory.size(); at += shape_.block_bytes) *address++ = memory.data() + at;
    }
    old = std::move(fresh);
  }

  std::vector<std::shared_ptr<Block>> blocks_;  // null where a window has dropped one
  std::vector<uint8_t*> addresses_;  // [block][head], which spares attention two cache misses a block
  const KeysShape shape_;
  const std::shared_ptr<const Executor> executor_;
};

// A cache is the states of all the steps, for one sequence.
//
// A state may drop what the next token does not need, as a window does. To go back further than that allows,
// the cache goes back to an earlier length that every state still has, and the tokens since then are run
// again. It keeps a few such lengths on purpose: that before the last call, and the latest *snapshots*.
class Cache {
 public:
  // Each step gets an entry, in order. One that remembers nothing has no shape.
  void add(const ExecutorPtr& executor, const std::optional<KeysShape>& shape) {
    states_.push_back(shape ? std::optional(State(executor, *shape)) : std::nullopt);
  }
  const State& state_of(size_t step) const { return *states_[step]; }
  template <class Visit>
  void for_each_state(Visit&& visit) const {
    for (std::optional<State>& state : states_)
      if (state) visit(*state);
  }
  // The tokens that the states hold.
  int length() const { return kept_[kNow]; }
  int64_t bytes() const {
    int64_t total = 0;
    for_each_state([&](const State& state) { total += state.bytes(); });
    return total;
  }

  // What it does not share with `other`, a cache of the same network.
  int64_t bytes_beside(const Cache& other) const {
    int64_t total = 0;
    for (size_t step = 0; step < states_.size(); ++step)
      if (states_[step]) total += states_[step]->bytes_beside(other.state_of(step));
    return total;
  }
  int64_t most_bytes(int length, int at_once) const {
    int64_t total = 0;
    for_each_state([&](const State& state) { total += state.most_bytes(length, at_once); });
    return total;
  }
  // The longest length, up to `wanted`, from which it can go on without running any token again.
  int resumable(int wanted) const {
    if (wanted >= length()) return length();
    // One state's going back may take another to a length that it lacks.
    for (int tried = -1; std::exchange(tried, wanted) != wanted;)
      for_each_state([&](const State& state) { wanted = state.resumable(wanted); });
    return wanted;
  }

  // Says that the sequence has `wanted` tokens, as each call must do first. Returns how many it holds.
  int truncate(int wanted) {
    const int before = std::max(length(), std::exchange(kept_[kBeforeCall], wanted));
    kept_[kNow] = resumable(wanted);
    for (int& kept : kept_) kept = std::min(kept, wanted);
    if (wanted >= before) return length();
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

  mutable std::vector<std::optional<State>> states_;
  Lengths kept_ = {};
};

}  // namespace intelgemm
