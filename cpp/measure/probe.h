// The roofline: plain reads by a team's threads, each from its own node.
#pragma once

#include "measure/kernels.h"
#include "program/executor.h"

namespace intelgemm {

constexpr int64_t kGrain = 8 * kLine;

class ReadProbe final : private Task {
 public:
  ReadProbe(ExecutorPtr executor, int64_t bytes) : executor_(std::move(executor)) {
    const std::vector<int>& node_ends = executor_->config().node_ends;
    region_bytes_ = round_up(ceil_div(bytes, node_ends.back()), kPage);
    uint64_t pattern = 0;
    for (size_t node = 0; node < node_ends.size(); ++node) {
      const int seats = node_ends[node] - int(regions_.size());
      const Allocation& block = memory_.emplace_back(size_t(seats * region_bytes_), executor_->homes()[node]);
      // No two pages are alike, or a hypervisor could merge them into one that stays in the cache.
      for (size_t at = 0; at < block.size(); at += sizeof pattern)
        std::memcpy(block.data() + at, &(pattern += 0x9E3779B97F4A7C15), sizeof pattern);
      for (int seat = 0; seat < seats; ++seat) regions_.push_back(block.data() + seat * region_bytes_);
    }
  }

  // Reads about `bytes` more of the buffer in each of `calls` dispatches. Returns the GB/s.
  double measure(const MeasuringKernels& kernels, const Read& how, int64_t bytes, int calls) {
    const int seats = int(regions_.size());
    kernels_ = &kernels;
    how_ = how;
    length_ = std::clamp(bytes / seats / kGrain * kGrain, kGrain, region_bytes_);
    const int chunks = length_ >= 2 << 20 ? kMaxChunks : length_ >= 128 << 10 ? 3 : 1;
    const int64_t start = now_ns();
    for (int i = 0; i < calls; ++i, at_ += length_) {
      if (at_ + length_ > region_bytes_) at_ = 0;
      Dispatch dispatch(*executor_);
      dispatch.program().append({this, seats, chunks});
      dispatch.run();
    }
    return double(length_ * seats * calls) / double(now_ns() - start);
  }

 private:
  void run(int, Claim& claim) const override {
    auto start = [&](int chunk) { return chunk_start(length_ / kGrain, chunk, claim.chunks()) * kGrain; };
    do {
      const int64_t from = start(claim.chunk());
      kernels_->read(regions_[claim.share()] + at_ + from, start(claim.chunk() + 1) - from, how_);
    } while (claim.next());
  }

  const char* name() const override { return "probe"; }

  const ExecutorPtr executor_;
  std::vector<Allocation> memory_;
  std::vector<const uint8_t*> regions_;  // one for each seat
  int64_t region_bytes_, at_ = 0, length_ = 0;
  const MeasuringKernels* kernels_ = nullptr;
  Read how_{};
};

}  // namespace intelgemm
