// The roofline: plain reads by a team's threads, each from its own node.
#pragma once

#include <cstdint>
#include <vector>

#include "measure/kernels.h"
#include "program/executor.h"
#include "runtime/arena.h"

namespace intelgemm {

class ReadProbe final : private Task {
 public:
  // Fills a buffer of `bytes`, with an equal region for each seat.
  ReadProbe(ExecutorPtr executor, int64_t bytes);

  // Reads about `bytes` more of the buffer in each of `calls` dispatches. Returns the GB/s.
  double measure(const MeasuringKernels& kernels, const Read& how, int64_t bytes, int calls);

 private:
  void run(int seat, Claim& claim) const override;
  const char* name() const override { return "probe"; }

  const ExecutorPtr executor_;
  std::vector<Allocation> memory_;       // one for each node
  std::vector<const uint8_t*> regions_;  // one for each seat
  int64_t region_bytes_ = 0;

  // What the current dispatch reads of each region, and how.
  int64_t start_ = 0;
  int64_t length_ = 0;
  const MeasuringKernels* kernels_ = nullptr;
  Read how_{};
};

}  // namespace intelgemm
