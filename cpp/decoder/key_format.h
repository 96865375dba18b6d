// How one key head's keys and values lie in a block of kBlockKeys positions, and so how they are stored and
// attended to. kernels/attend.h has the arithmetic.
//
// A block has two *parts*, and then a bfloat16 scale for each part of each position. A part has one plane or
// two. Usually the parts are the keys and the values. In latent attention a value is the start of its key.
// There the parts are that start and the rest of the key, and values are *repacked* from the first part.
//
// Keys lie as int8 weights do, with an output channel for each position. Values have an input for each
// position, and no offset of 128. A position's *slot* is its place within the block.
#pragma once

#include <cstdint>

#include "base/sizes.h"
#include "formats/format.h"
#include "kernels/kernels.h"

namespace intelgemm {

constexpr int kMaxHeadSize = 4096;

class KeyFormat {
 public:
  // `value_size` is 0 for keys alone.
  KeyFormat(int key_size, int value_size, bool is_latent, int planes);

  int key_size() const { return is_latent_ ? sizes_[0] + sizes_[1] : sizes_[0]; }
  int value_size() const { return sizes_[value_part()]; }
  int padded_value_size() const { return padded_size(value_part()); }
  int64_t block_bytes() const { return scales_offset_ + kParts * kBlockKeys * kScaleBytes; }
  // The room that one block's repacked values take.
  int64_t repacked_bytes() const { return is_latent_ ? part_bytes(0) : 0; }
  // What storing so many positions touches: about one line for each three values of a key.
  int64_t bytes_touched(int positions) const { return int64_t(positions) * key_size() * kLine / 3; }

  // Quantizes one position into a block. `floats` has both parts, end to end. If some are not finite, the
  // scores of that position become NaN. So that reaches the queries that see it, and no others.
  void store(const Kernels& kernels, const float* floats, uint8_t* block, int slot) const;
  // Copies one position from block to block, in latent attention.
  void copy_latent(const uint8_t* from, int from_slot, uint8_t* to, int to_slot) const;
  // Writes a block's values in the layout of values. It does nothing outside latent attention.
  void repack(const Kernels& kernels, const uint8_t* block, uint8_t* values) const {
    for (int64_t at = 0; at < repacked_bytes(); at += plane_bytes(0))
      kernels.attention.keys_to_values(block + at, padded_size(0), values + at);
  }

  // The memory that so many encoded queries take.
  int64_t queries_bytes(const Kernels& kernels, int count) const;
  // Makes `work` ready for up to `count` queries, which will lie in `memory`.
  void place_queries(const Kernels& kernels, Attend& work, int count, uint8_t* memory) const;
  // Quantizes and encodes one of them. `factor` multiplies its scores.
  void set_query(const Kernels& kernels, Attend& work, int index, const float* query, float factor) const;

  // Runs the queries against one block. `repacked` is read only in latent attention.
  void attend(const Kernels& kernels, Attend& work, const uint8_t* block, const uint8_t* repacked) const {
    const auto* const scales = reinterpret_cast<const uint16_t*>(block + scales_offset_);
    work.scales = scales;
    work.keys[0] = {.bytes = block, .scales = scales, .size = padded_size(0)};
    work.keys[1] = {.bytes = block + part_bytes(0), .scales = scales + kBlockKeys, .size = padded_size(1)};
    work.values = work.keys[value_part()];
    if (is_latent_) work.values.bytes = repacked;
    kernels.attention.attend(work);
  }

 private:
  static constexpr int kParts = 2;
  static constexpr int64_t kScaleBytes = sizeof(uint16_t);

  int key_parts() const { return is_latent_ ? 2 : 1; }
  int value_part() const { return is_latent_ ? 0 : 1; }
  int padded_size(int part) const { return int(round_up(sizes_[part], kPanelWidth)); }
  int plane_bytes(int part) const { return padded_size(part) * kBlockKeys; }
  int64_t part_bytes(int part) const { return int64_t(planes_) * plane_bytes(part); }

  int64_t query_part_bytes(const Kernels& kernels, int part, int count) const;
  float quantize(const Kernels& kernels, int part, const float* floats, int8_t* quantized) const;

  int sizes_[kParts];
  int planes_;
  int scales_offset_;
  bool is_latent_;
};

}  // namespace intelgemm
