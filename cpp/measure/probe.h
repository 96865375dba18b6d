// The roofline: plain reads by a team's threads, each from its own node.
#pragma once

#include <memory>
#include <vector>

#include "measure/kernels.h"
#include "program/executor.h"

namespace intelgemm {

class ReadProbe final : private Task {
 public:
  ReadProbe(std::shared_ptr<Executor> executor, int64_t bytes);

  // Reads about `bytes` more of the buffer in each of `calls` dispatches. Returns the GB/s.
  double measure(const MeasuringKernels& kernels, const Read& how, int64_t bytes, int calls);

 private:
  void run(int seat, Claim& claim) const override;
  const char* name() const override { return "probe"; }

  const std::shared_ptr<Executor> executor_;
  std::vector<Allocation> memory_;
  std::vector<const uint8_t*> regions_;  // one for each seat
  int64_t region_bytes_, at_ = 0, length_ = 0;
  const MeasuringKernels* kernels_ = nullptr;
  Read how_{};
};

}  // namespace intelgemm
