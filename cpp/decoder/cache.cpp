#include "decoder/cache.h"

#include <algorithm>
#include <utility>

#include "kernels/kernels.h"

namespace intelgemm {

Cache::Cache(const Cache& other)
    : length_(other.length_),
      before_call_(other.before_call_),
      last_snapshot_(other.last_snapshot_),
      older_snapshot_(other.older_snapshot_) {
  for (const std::unique_ptr<State>& state : other.states_)
    states_.push_back(state ? state->fork() : nullptr);
}

int64_t Cache::bytes() const {
  int64_t total = 0;
  for_each_state([&](const State& state) { total += state.bytes(); });
  return total;
}

void Cache::for_each_block(const std::function<void(const Block&)>& visit) const {
  for_each_state([&](const State& state) {
    for (const std::shared_ptr<Block>& block : state.blocks()) {
      if (block) visit(*block);
    }
  });
}

int Cache::truncate(int length) {
  const int before = std::max(length_, std::exchange(before_call_, length));
  last_snapshot_ = std::min(last_snapshot_, length);
  older_snapshot_ = std::min(older_snapshot_, length);
  if (length >= before) return length_;
  length = std::min(length, length_);
  // One state's going back may take another to a length that it lacks.
  do {
    length_ = length;
    for_each_state([&](const State& state) { length = state.resumable(length); });
  } while (length < length_);
  free_the_rest();
  return length_;
}

void Cache::snapshot(int length) {
  if (length != last_snapshot_) older_snapshot_ = std::exchange(last_snapshot_, length);
}

int64_t Cache::missing_bytes(int count, int at_once) const {
  int64_t total = 0;
  for_each_state(
      [&](const State& state) { total += state.missing_bytes(length_, length_ + count, at_once); });
  return total;
}

void Cache::reserve(int count) {
  for_each_state([&](State& state) { state.reserve(length_, length_ + count); });
}

void Cache::advance(int count) {
  length_ += count;
  if (length_ % kBlockKeys < count) free_the_rest();  // once a block is often enough
}

void Cache::free_the_rest() {
  const Lengths kept = {length_, before_call_, last_snapshot_, older_snapshot_};
  for_each_state([&](State& state) { state.keep_only(kept); });
}

}  // namespace intelgemm
