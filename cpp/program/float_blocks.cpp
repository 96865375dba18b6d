#include "program/float_blocks.h"

#include "base/sizes.h"

namespace intelgemm {

View FloatBlocks::take(int rows, int columns) {
  const int64_t stride = round_up(int64_t(columns) * size_of(Dtype::float32), kLine);
  const size_t bytes = size_t(rows * stride);
  const size_t room = blocks_.empty() ? 0 : blocks_.back().size();
  if (room == 0 || last_block_used_ + bytes > room) {
    const bool huge = last_block_used_ + bytes >= kHugePage / 2;
    blocks_.emplace_back(2 * room + bytes + 1, huge);
    last_block_used_ = 0;
  }
  uint8_t* const data = blocks_.back().data() + last_block_used_;
  last_block_used_ += bytes;
  return {.data = data, .stride = stride, .rows = rows, .columns = columns, .dtype = Dtype::float32};
}

// Each block is over twice the one before, so the last alone is soon enough.
void FloatBlocks::free_old_blocks() {
  if (blocks_.size() <= 1) return;
  blocks_.erase(blocks_.begin(), blocks_.end() - 1);
  ++generation_;
}

}  // namespace intelgemm
