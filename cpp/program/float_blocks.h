// Room for the values between a program's stages. Nothing in it outlasts a run, so programs can share it.
#pragma once

#include <cstdint>
#include <vector>

#include "base/view.h"
#include "runtime/pages.h"

namespace intelgemm {

class FloatBlocks {
 public:
  // Each row starts on a line, and has room up to the next one. What was given before does not move.
  View take(int rows, int columns);

  // Once the stages that use them are appended, the floats given since a mark may be given again.
  struct Mark {
    size_t blocks = 0;
    size_t used = 0;  // of the last block
  };
  Mark mark() const { return {.blocks = blocks_.size(), .used = last_block_used_}; }
  void rewind(Mark mark) { last_block_used_ = mark.blocks == blocks_.size() ? mark.used : 0; }

  // Frees the blocks that have become too small. If there are any, a new generation starts, and all that
  // was given in an earlier one is gone.
  void free_old_blocks();
  uint64_t generation() const { return generation_; }

 private:
  std::vector<Pages> blocks_;
  size_t last_block_used_ = 0;
  uint64_t generation_ = 0;
};

}  // namespace intelgemm
