#include "program/program.h"

namespace intelgemm {

void Program::restart(Trace* trace) {
  trace_ = trace;
  entries_.resize(1);
  entries_[0].next = kEnd;
  current_ = insert_after_ = 0;
  weights_after_ = nullptr;
  timed_into_ = nullptr;
  memory_.release();
  // Each block is over twice the one before, so the last alone is soon enough.
  if (float_blocks_.size() > 1) float_blocks_.erase(float_blocks_.begin(), float_blocks_.end() - 1);
  last_block_used_ = 0;
}

void Program::append(const Stage& stage, const Lookahead* weights) {
  INTELGEMM_ASSERT(stage.task && stage.shares >= 1 && stage.chunks >= 1);
  insert({stage, weights, nullptr, nullptr, timed_into_, kEnd});
}

void Program::insert(const Entry& entry) {
  entries_.push_back(entry);
  entries_.back().next = std::exchange(entries_[insert_after_].next, int(entries_.size()) - 1);
  insert_after_ = entries_.size() - 1;
}

View Program::floats(int rows, int columns) {
  const int64_t stride = round_up(int64_t(columns) * size_of(Dtype::float32), kLine);
  const size_t bytes = size_t(rows * stride), room = float_blocks_.empty() ? 0 : float_blocks_.back().size();
  if (room == 0 || last_block_used_ + bytes > room) {
    float_blocks_.emplace_back(2 * room + bytes + 1, last_block_used_ + bytes >= kHugePage / 2);
    last_block_used_ = 0;
  }
  uint8_t* const data = float_blocks_.back().data() + last_block_used_;
  last_block_used_ += bytes;
  return {data, stride, rows, columns, Dtype::float32};
}

const Lookahead* Program::next_weights() const {
  for (int index = entries_[current_].next; index != kEnd; index = entries_[size_t(index)].next) {
    const Entry& entry = entries_[size_t(index)];
    if (entry.weights) return entry.weights;
  }
  return weights_after_;
}

const Stage* Program::next() {
  for (;;) {
    if (int64_t* total = entries_[current_].timed_into) *total += now_ns();
    if (entries_[current_].next == kEnd) return nullptr;
    current_ = insert_after_ = size_t(entries_[current_].next);
    Entry& entry = entries_[current_];
    if ((timed_into_ = entry.timed_into)) *timed_into_ -= now_ns();
    if (entry.call) {
      entry.call(entry.describe, *this);
      continue;
    }
    entry.stage.then = next_weights();
    entry.stage.last = entry.next == kEnd;
    return &entry.stage;
  }
}

void Program::reclaim() const {
  constexpr size_t kFirstStages = 4;
  for (size_t index = 1; index < entries_.size() && index <= kFirstStages; ++index) {
    if (entries_[index].stage.shares <= 1) continue;
    for (Lines lines : entries_[index].stage.description) lines.fetch_to_write();
  }
}

}  // namespace intelgemm
