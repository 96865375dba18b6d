#include "decoder/keys.h"

#include <cstring>
#include <random>

namespace intelgemm {
namespace {

int blocks_for(int positions) { return int(ceil_div(positions, kBlockKeys)); }

}  // namespace

int Keys::resumable(int length) const {
  if (shape_.window >= kMaxPositions) return length;
  for (int index = blocks_for(length) - 1; index >= shape_.first_block_seen(length); --index) {
    if (!blocks_[size_t(index)]) length = index * kBlockKeys;
  }
  return length;
}

// The block of a length's next token stays too, or going back and forth there would allocate every time.
void Keys::keep_only(const Lengths& lengths) {
  auto first_needed = [&](int length) { return shape_.first_block_seen(length - kUndoTokens); };
  auto end_needed = [](int length) { return length > 0 ? length / kBlockKeys + 1 : 0; };
  const int longest = *std::max_element(lengths.begin(), lengths.end());
  blocks_.resize(std::min(blocks_.size(), size_t(end_needed(longest))));
  for (int index = 0; index < std::min(first_needed(longest), int(blocks_.size())); ++index) {
    auto needs_it = [&](int length) { return first_needed(length) <= index && index < end_needed(length); };
    if (std::none_of(lengths.begin(), lengths.end(), needs_it)) blocks_[size_t(index)].reset();
  }
}

void Keys::reserve(int begin, int end) {
  const size_t count = std::max(blocks_.size(), size_t(blocks_for(end)));
  addresses_.resize(count * size_t(shape_.heads));
  blocks_.resize(count);
  for (int index = begin / kBlockKeys; index < blocks_for(end); ++index) {
    if (skips(index, begin, end)) {
      blocks_[size_t(index)].reset();
    } else if (!owns(index)) {
      make_own(index);
    }
  }
}

// Neighbouring heads on one node share an allocation. Nothing changes until all are made.
void Keys::make_own(int index) {
  const std::vector<Home>& homes = executor_->homes();
  auto node_of = [&](int head) { return shape_.node_of(head, section_of(index), int(homes.size())); };
  auto fresh = std::make_shared<Block>();
  for (int first = 0, end = 1; end <= shape_.heads; ++end) {
    if (end < shape_.heads && node_of(end) == node_of(first)) continue;
    fresh->emplace_back(size_t((end - first) * shape_.block_bytes), homes[size_t(node_of(first))]);
    first = end;
  }
  std::shared_ptr<Block>& old = blocks_[size_t(index)];
  uint8_t** address = &addresses_[size_t(index) * size_t(shape_.heads)];
  for (size_t part = 0; part < fresh->size(); ++part) {
    const Allocation& memory = (*fresh)[part];
    if (old) std::memcpy(memory.data(), (*old)[part].data(), memory.size());
    for (size_t at = 0; at < memory.size(); at += size_t(shape_.block_bytes)) *address++ = memory.data() + at;
  }
  old = std::move(fresh);
}

int64_t Keys::missing_bytes(int begin, int end, int at_once) const {
  int missing = 0;
  for (int index = begin / kBlockKeys; index < blocks_for(end); ++index) missing += !owns(index);
  // A recurrent state has the last blocks of the pass before, and those of this one.
  const int most_at_once = shape_.is_recurrent ? 5 : blocks_for(shape_.window + kUndoTokens + at_once) + 1;
  return std::min(missing, most_at_once) * shape_.block_bytes * shape_.heads;
}

int64_t Keys::bytes() const {
  const int64_t held = int64_t(blocks_.size()) - std::count(blocks_.begin(), blocks_.end(), nullptr);
  return held * shape_.heads * shape_.block_bytes;
}

void Keys::count_placement(std::map<int, int64_t>& totals) const {
  for (const std::shared_ptr<Block>& block : blocks_) {
    if (!block) continue;
    for (const auto& [node, bytes] : placement_of(*block)) totals[node] += bytes;
  }
}

void Keys::make_up() {
  std::minstd_rand random;
  for (size_t index = 0; index < addresses_.size(); ++index) {
    if (!owns(int(index) / shape_.heads)) continue;
    // Each two bytes are a small, positive bfloat16, in case they are a scale.
    std::generate_n(reinterpret_cast<uint16_t*>(addresses_[index]), shape_.block_bytes / 2,
                    [&] { return uint16_t(0x3B80 + random() % 0x100); });
  }
}

}  // namespace intelgemm
