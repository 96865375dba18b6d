// GGUF's quantized types. Each stores a row as blocks of 32 to 256 weights, with their scales.
#pragma once

#include <cstdint>
#include <vector>

namespace intelgemm {

// What a block of integers holds: weight = scale * code + minimum.
struct BlockValues {
  uint8_t* codes;  // which are zero at first
  float* scales;   // one for each group
  float* minimums;
};

struct BlockType {
  const char* name;
  int number;   // in a file's header
  int weights;  // in a block
  int bytes;
  // A type whose codes our kernels take has these.
  const char* format = nullptr;  // ours, in formats/format.h
  int group_size = 0;
  bool has_minimums = false;
  void (*decode)(const uint8_t* block, const BlockValues& to) = nullptr;
  // Any other has this. The IQ types look their weights up in a grid of so many floats.
  void (*to_floats)(const uint8_t* block, const float* grid, float* to) = nullptr;
  int grid_size = 0;
};

const std::vector<BlockType>& block_types();

}  // namespace intelgemm
