// A *key format* says how one key head's keys and values lie in a block of kBlockKeys positions, and so how
// they are stored and attended to.
#pragma once

#include "kernels/kernels.h"

namespace intelgemm {

struct HeadSizes {
  int key, value;

  int padded_value() const { return int(round_up(value, kLineFloats)); }
  int padded_key() const { return int(round_up(key, kLineFloats)); }
  // What a format may use of a thread's own memory.
  int64_t scratch_bytes() const {
    return (padded_key() + kBlockKeys * padded_value()) * int64_t(sizeof(uint16_t));
  }
};

struct KeyFormat {
  int64_t (*block_bytes)(const HeadSizes& sizes);
  // The key and the value are padded with zeros. One that the format cannot hold makes the scores of that
  // position NaN, so that it reaches the queries that see it and no others.
  void (*store)(const Kernels&, const HeadSizes& sizes, const float* key, const float* value, uint8_t* block,
                int slot, uint8_t* scratch);
  // It points `work` to the block's keys and values, and runs it.
  void (*attend)(const Kernels&, const HeadSizes& sizes, Attend& work, const uint8_t* block,
                 uint8_t* scratch);
};

// Keys as float16 [key][kBlockKeys], and then values as float16 [kBlockKeys][padded value].
extern const KeyFormat kHalves;
// The same keys alone, since a value is the start of its key.
extern const KeyFormat kLatentHalves;

}  // namespace intelgemm
