#include "measure/probe.h"

#include <algorithm>
#include <utility>

#include "runtime/pages.h"

namespace intelgemm {
namespace {

constexpr int64_t kGrain = 8 * kLine;  // reads start and end on multiples of this

int chunks_for(int64_t bytes) {
  if (bytes >= 2 << 20) return kMaxChunks;
  return bytes >= 128 << 10 ? 3 : 1;
}

}  // namespace

ReadProbe::ReadProbe(ExecutorPtr executor, int64_t bytes) : executor_(std::move(executor)) {
  const std::vector<int>& node_ends = executor_->config().node_ends;
  region_bytes_ = round_up(ceil_div(bytes, node_ends.back()), kPage);
  uint64_t pattern = 0;
  for (size_t node = 0; node < node_ends.size(); ++node) {
    const int seats = node_ends[node] - int(regions_.size());
    const Allocation& block = memory_.emplace_back(size_t(seats * region_bytes_), executor_->homes()[node]);
    // No two pages are alike, or a hypervisor could merge them into one that stays in the cache.
    for (size_t at = 0; at < block.size(); at += sizeof pattern) {
      pattern += 0x9E3779B97F4A7C15;
      store(block.data() + at, pattern);
    }
    for (int seat = 0; seat < seats; ++seat) regions_.push_back(block.data() + seat * region_bytes_);
  }
}

double ReadProbe::measure(const MeasuringKernels& kernels, const Read& how, int64_t bytes, int calls) {
  const int seats = int(regions_.size());
  kernels_ = &kernels;
  how_ = how;
  length_ = std::clamp(bytes / seats / kGrain * kGrain, kGrain, region_bytes_);
  const int chunks = chunks_for(length_);
  const int64_t start_ns = now_ns();
  for (int i = 0; i < calls; ++i) {
    if (start_ + length_ > region_bytes_) start_ = 0;
    Dispatch dispatch(*executor_);
    dispatch.program().append({this, seats, chunks});
    dispatch.run();
    start_ += length_;
  }
  return double(length_ * seats * calls) / double(now_ns() - start_ns);
}

void ReadProbe::run(int, Claim& claim) const {
  auto offset_of = [&](int chunk) { return chunk_start(length_ / kGrain, chunk, claim.chunks()) * kGrain; };
  do {
    const int64_t begin = offset_of(claim.chunk());
    const int64_t end = offset_of(claim.chunk() + 1);
    kernels_->read(regions_[claim.share()] + start_ + begin, end - begin, how_);
  } while (claim.next());
}

}  // namespace intelgemm
