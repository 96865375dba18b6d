#include "program/profile.h"

#include "base/assert.h"
#include "base/sizes.h"
#include "runtime/loader.h"
#include "runtime/waiting.h"

namespace intelgemm {

void Profile::start(int seats, size_t most_stages) {
  times_.clear();
  stride_ = size_t(round_up(int64_t(most_stages), kLinePair / int64_t(sizeof(int64_t))));
  busy_ns_.assign(size_t(seats) * stride_, 0);
}

const Stage* Profile::begin_stage(const Stage& stage, size_t part) {
  INTELGEMM_ASSERT(times_.size() < stride_);
  stage_start_ns_ = now_ns();
  times_.push_back({.part = part,
                    .name = stage.task->name(),
                    .shares = stage.shares,
                    .bytes = stage.bytes,
                    .ns = 0,
                    .busy_ns = 0});
  task_ = stage.task;
  stage_ = stage;
  stage_.task = this;
  is_in_stage_ = true;
  return &stage_;
}

void Profile::end_stage() {
  if (is_in_stage_) times_.back().ns = now_ns() - stage_start_ns_;
  is_in_stage_ = false;
}

std::vector<StageTime> Profile::times() const {
  std::vector<StageTime> times = times_;
  for (size_t first = 0; first < busy_ns_.size(); first += stride_) {
    for (size_t stage = 0; stage < times.size(); ++stage) times[stage].busy_ns += busy_ns_[first + stage];
  }
  return times;
}

void Profile::run(int seat, Claim& claim) const {
  // A clock that stands still while the thread waits for another.
  auto working_ns = [&] { return now_ns() - claim.loader().waited_ns(); };
  const int64_t start = working_ns();
  task_->run(seat, claim);
  busy_ns_[size_t(seat) * stride_ + times_.size() - 1] += working_ns() - start;
}

}  // namespace intelgemm
