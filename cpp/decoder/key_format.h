// How one key head's keys and values lie in a block of kBlockKeys positions, and so how they are stored and
// attended to. kernels/attend.h has the arithmetic.
//
// A block has two *parts*, and then a bfloat16 scale for each part of each position. A part has one plane or
// two. Usually the parts are the keys and the values. In latent attention a value is the start of its key.
// There the parts are that start and the rest of the key, and a block's values are *repacked* from the first
// part.
#pragma once

#include "kernels/kernels.h"
#include "ops/rows.h"

namespace intelgemm {

constexpr int kMaxHeadSize = 4096;

class KeyFormat {
 public:
  KeyFormat(int key, int value, bool is_latent, int planes);

  int key_size() const { return is_latent_ ? sizes_[0] + sizes_[1] : sizes_[0]; }
  int value_size() const { return sizes_[!is_latent_]; }
  int padded_value() const { return padded(!is_latent_); }
  int64_t block_bytes() const { return scales_offset_ + 2 * kBlockKeys * int64_t(sizeof(uint16_t)); }
  int64_t repacked_bytes() const { return is_latent_ ? part_bytes(0) : 0; }

  // `parts` has the floats of both, end to end. If some are not finite, the scores of that position become
  // NaN. So that reaches the queries that see it, and no others.
  void store(const Kernels&, const float* parts, uint8_t* block, int slot) const;
  // One position of a block, in latent attention.
  void copy_latent(const uint8_t* from, int from_slot, uint8_t* to, int to_slot) const;
  void repack(const Kernels&, const uint8_t* block, uint8_t* values) const;

  // Makes `work` ready for up to `count` queries, which will take `queries_bytes` of `memory`.
  void start(const Kernels&, Attend& work, int count, uint8_t* memory) const;
  int64_t queries_bytes(const Kernels&, int count) const;
  // `factor` multiplies its scores.
  void set_query(const Kernels&, Attend& work, int index, const float* query, float factor) const;
  // `repacked` is read only in latent attention.
  void attend(const Kernels&, Attend& work, const uint8_t* block, const uint8_t* repacked) const;

 private:
  int padded(int part) const { return int(round_up(sizes_[part], kPanelWidth)); }
  int64_t part_bytes(int part) const { return int64_t(planes_) * padded(part) * kBlockKeys; }
  int64_t query_part_bytes(const Kernels&, int part, int count) const;
  float quantize(const Kernels&, int part, const float* parts, int8_t* q) const;

  int sizes_[2];
  int planes_;
  int scales_offset_;
  bool is_latent_;
};

}  // namespace intelgemm
