// One sequence's keys and values, as float16, for all the layers.
//
// Positions are cut into *sections* of whole blocks. Attention sums each section alone, and then merges
// the sums in order. So threads can take different sections, and the bits do not depend on who took which.
// The first 32 sections are one block each. After that, each doubling of the position has 16, which keeps the
// merging short at any length.
//
// A section of one key head is one allocation, on the node whose threads read it.
#pragma once

#include <memory>
#include <vector>

#include "kernels/kernels.h"
#include "program/executor.h"

namespace intelgemm {

constexpr int kMaxPositions = 1 << 24;

// The section that holds a block, and the first block of a section.
inline int section_of(int block) {
  const int doublings = block < 32 ? 0 : 27 - __builtin_clz(unsigned(block));
  return 16 * doublings + (block >> doublings);
}
inline int first_block_of(int section) {
  return section < 32 ? section : (16 + section % 16) << (section / 16 - 1);
}

struct CacheShape {
  int layers, heads, key_size, value_size;
  bool is_latent;  // a value is the start of its key, and is not stored again

  int padded_value_size() const { return int(round_up(value_size, kLineFloats)); }
  // A block holds its keys as [key_size][kBlockKeys], and then its values as [kBlockKeys][padded_value_size].
  int block_halves() const { return (key_size + (is_latent ? 0 : padded_value_size())) * kBlockKeys; }
  int64_t block_bytes() const { return block_halves() * int64_t(sizeof(uint16_t)); }
  // Nodes take whole heads if that is even. Otherwise a head's sections go round the nodes.
  bool keeps_heads_whole(int nodes) const { return heads % nodes == 0; }
  int node_of(int head, int section, int nodes) const {
    return keeps_heads_whole(nodes) ? head * nodes / heads : (head + section) % nodes;
  }
};

// It does not know the sequence's length. Whatever lies beyond that is never read as a key or a value.
class Cache {
 public:
  Cache(std::shared_ptr<Executor> executor, const CacheShape& shape)
      : executor_(std::move(executor)), shape_(shape) {}

  // The bytes that `reserve` would add.
  int64_t missing_bytes(int positions) const;
  void reserve(int positions);
  // A new cache with this one's first positions.
  std::unique_ptr<Cache> copy(int positions) const;

  const std::vector<Allocation>& memory() const { return sections_; }
  uint16_t* block(int layer, int head, int index) const {
    const int section = section_of(index), first = first_block_of(section);
    INTELGEMM_ASSERT(section < section_count());
    const int64_t before = int64_t(layer) * (first_block_of(section + 1) - first) + index - first;
    return reinterpret_cast<uint16_t*>(sections_[size_t(section * shape_.heads + head)].data()) +
           before * shape_.block_halves();
  }

 private:
  int section_count() const { return int(sections_.size()) / shape_.heads; }

  const std::shared_ptr<Executor> executor_;
  const CacheShape shape_;
  std::vector<Allocation> sections_;  // [section][head], each [layer][block]
};

}  // namespace intelgemm
