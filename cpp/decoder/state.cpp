#include "decoder/state.h"

#include <cstring>
#include <random>

#include "base/sizes.h"
#include "program/executor.h"

namespace intelgemm {
namespace {

int blocks_for(int positions) { return int(ceil_div(positions, kBlockKeys)); }

// Going on from a length needs the blocks [first_needed, end_needed).
int first_needed(const StateShape& shape, int length) { return shape.first_block_seen(length - kUndoTokens); }

// The next token's block counts too, or going back and forth at its start would allocate every time.
int end_needed(int length) { return length > 0 ? length / kBlockKeys + 1 : 0; }

bool is_needed(const StateShape& shape, const KeptLengths& lengths, int index) {
  for (int length : lengths)
    if (first_needed(shape, length) <= index && index < end_needed(length)) return true;
  return false;
}

}  // namespace

State::State(std::shared_ptr<const Executor> executor, const StateShape& shape)
    : shape_(shape), executor_(std::move(executor)) {}

void State::reserve(int begin, int end) {
  const size_t count = std::max(blocks_.size(), size_t(blocks_for(end)));
  addresses_.resize(count * size_t(shape_.heads));
  blocks_.resize(count);
  for (int index = begin / kBlockKeys; index < blocks_for(end); ++index) {
    if (is_passed_over(index, begin, end)) {
      blocks_[index].reset();
    } else if (!is_writable(index)) {
      make_writable(index);
    }
  }
}

void State::keep_only(const KeptLengths& lengths) {
  const int longest = *std::max_element(lengths.begin(), lengths.end());
  blocks_.resize(std::min(blocks_.size(), size_t(end_needed(longest))));
  const int before_window = std::min(first_needed(shape_, longest), int(blocks_.size()));
  for (int index = 0; index < before_window; ++index)
    if (!is_needed(shape_, lengths, index)) blocks_[index].reset();
}

int State::resumable(int length) const {
  if (!shape_.has_window()) return length;
  // A missing block shortens the length, whose window then reaches further back.
  for (int index = blocks_for(length) - 1; index >= shape_.first_block_seen(length); --index)
    if (!holds(index)) length = index * kBlockKeys;
  return length;
}

void State::fill_with_noise() {
  // Each two bytes are a small, positive bfloat16, in case they are a scale.
  constexpr int kSmallest = 0x3B80;
  constexpr int kChoices = 0x100;
  std::minstd_rand random;
  for (int index = 0; index < int(addresses_.size()) / shape_.heads; ++index) {
    if (!is_writable(index)) continue;
    for (int head = 0; head < shape_.heads; ++head) {
      auto* const words = reinterpret_cast<uint16_t*>(block(head, index));
      for (int64_t i = 0; i < shape_.block_bytes / 2; ++i)
        words[i] = uint16_t(kSmallest + random() % kChoices);
    }
  }
}

int64_t State::bytes() const {
  const int64_t dropped = std::count(blocks_.begin(), blocks_.end(), nullptr);
  return bytes_of(int64_t(blocks_.size()) - dropped);
}

int64_t State::bytes_beside(const State& other) const {
  int64_t unshared = 0;
  for (size_t index = 0; index < blocks_.size(); ++index) {
    const bool is_shared = index < other.blocks_.size() && blocks_[index] == other.blocks_[index];
    if (blocks_[index] && !is_shared) ++unshared;
  }
  return bytes_of(unshared);
}

int64_t State::missing_bytes(int begin, int end, int at_once) const {
  int missing = 0;
  for (int index = begin / kBlockKeys; index < blocks_for(end); ++index)
    if (!is_writable(index)) ++missing;
  return bytes_of(std::min(missing, most_blocks_in_a_pass(at_once)));
}

int64_t State::most_bytes(int length, int at_once) const {
  constexpr int64_t kEarlierLengths = std::tuple_size_v<KeptLengths> - 1;
  const int64_t for_one_length = blocks_for(shape_.window + kUndoTokens) + 1;
  const int64_t most_held = most_blocks_in_a_pass(at_once) + kEarlierLengths * for_one_length;
  return bytes_of(std::min<int64_t>(blocks_for(length), most_held));
}

void State::count_placement(std::map<int, int64_t>& bytes_on_node) const {
  for (const std::shared_ptr<Block>& block : blocks_) {
    if (!block) continue;
    for (const auto& [node, bytes] : placement_of(*block)) bytes_on_node[node] += bytes;
  }
}

int State::most_blocks_in_a_pass(int at_once) const {
  constexpr int kRecurrentBlocks = 5;  // the last blocks of the pass before, and those of this one
  return shape_.is_recurrent ? kRecurrentBlocks : blocks_for(shape_.window + kUndoTokens + at_once) + 1;
}

// Whether a pass over [begin, end) starts the block and has done with it, so that it need not be stored.
bool State::is_passed_over(int index, int begin, int end) const {
  return shape_.is_recurrent && begin <= index * kBlockKeys && index < first_needed(shape_, end);
}

bool State::is_writable(int index) const {
  return size_t(index) < blocks_.size() && blocks_[index].use_count() == 1;
}

// All the memory is allocated first, so running out of it changes nothing.
void State::make_writable(int index) {
  std::shared_ptr<Block> fresh = allocate_block(index);
  const Block* const shared = blocks_[index].get();
  size_t next_address = size_t(index) * size_t(shape_.heads);
  for (size_t part = 0; part < fresh->size(); ++part) {
    const Allocation& memory = (*fresh)[part];
    if (shared) std::memcpy(memory.data(), (*shared)[part].data(), memory.size());
    for (size_t offset = 0; offset < memory.size(); offset += shape_.block_bytes)
      addresses_[next_address++] = memory.data() + offset;
  }
  blocks_[index] = std::move(fresh);
}

// Neighbouring heads on one node share an allocation.
std::shared_ptr<State::Block> State::allocate_block(int index) const {
  const std::vector<Home>& homes = executor_->homes();
  auto node_of = [&](int head) { return shape_.node_of(head, section_of(index), int(homes.size())); };
  auto block = std::make_shared<Block>();
  for (int first = 0; first < shape_.heads;) {
    int end = first + 1;
    while (end < shape_.heads && node_of(end) == node_of(first)) ++end;
    block->emplace_back(size_t((end - first) * shape_.block_bytes), homes[node_of(first)]);
    first = end;
  }
  return block;
}

}  // namespace intelgemm
