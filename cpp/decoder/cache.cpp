#include "decoder/cache.h"

#include <algorithm>
#include <utility>

#include "kernels/kernels.h"

namespace intelgemm {

Cache::Cache(std::vector<std::optional<State>> states) : states_(std::move(states)) {}

int Cache::truncate(int wanted) {
  const bool goes_back = wanted < std::max(length_, length_before_call_);
  length_ = resumable(wanted);
  length_before_call_ = wanted;
  last_snapshot_ = std::min(last_snapshot_, wanted);
  older_snapshot_ = std::min(older_snapshot_, wanted);
  if (goes_back) free_unneeded_blocks();
  return length_;
}

int Cache::resumable(int wanted) const {
  if (wanted >= length_) return length_;
  // One state's going back may take another to a length that it lacks.
  for (;;) {
    int agreed = wanted;
    for (const std::optional<State>& state : states_)
      if (state) agreed = state->resumable(agreed);
    if (agreed == wanted) return agreed;
    wanted = agreed;
  }
}

void Cache::snapshot(int length) {
  if (length == last_snapshot_) return;
  older_snapshot_ = last_snapshot_;
  last_snapshot_ = length;
}

void Cache::reserve(int count) {
  for (std::optional<State>& state : states_)
    if (state) state->reserve(length_, length_ + count);
}

void Cache::advance(int count) {
  length_ += count;
  const bool ended_a_block = length_ % kBlockKeys < count;
  if (ended_a_block) free_unneeded_blocks();
}

void Cache::fill(int length) {
  constexpr int kAtOnce = 1024;  // so that windows free their blocks along the way
  while (length_ < length) {
    const int count = std::min(length - length_, kAtOnce);
    reserve(count);
    advance(count);
  }
  for (std::optional<State>& state : states_)
    if (state) state->fill_with_noise();
}

int64_t Cache::bytes() const {
  int64_t total = 0;
  for (const std::optional<State>& state : states_)
    if (state) total += state->bytes();
  return total;
}

int64_t Cache::bytes_beside(const Cache& other) const {
  int64_t total = 0;
  for (size_t step = 0; step < states_.size(); ++step)
    if (states_[step]) total += states_[step]->bytes_beside(other.state_of(step));
  return total;
}

int64_t Cache::missing_bytes(int count, int at_once) const {
  int64_t total = 0;
  for (const std::optional<State>& state : states_)
    if (state) total += state->missing_bytes(length_, length_ + count, at_once);
  return total;
}

int64_t Cache::most_bytes(int length, int at_once) const {
  int64_t total = 0;
  for (const std::optional<State>& state : states_)
    if (state) total += state->most_bytes(length, at_once);
  return total;
}

std::map<int, int64_t> Cache::placement() const {
  std::map<int, int64_t> bytes_on_node;
  for (const std::optional<State>& state : states_)
    if (state) state->count_placement(bytes_on_node);
  return bytes_on_node;
}

void Cache::free_unneeded_blocks() {
  const KeptLengths kept = {length_, length_before_call_, last_snapshot_, older_snapshot_};
  for (std::optional<State>& state : states_)
    if (state) state->keep_only(kept);
}

}  // namespace intelgemm
