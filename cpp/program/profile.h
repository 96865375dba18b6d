// The time of each stage of a program, and how much of it the threads worked.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/board.h"
#include "runtime/stage.h"

namespace intelgemm {

struct StageTime {
  size_t part;  // of the program
  const char* name;
  int shares;
  int64_t bytes;
  int64_t ns;
  int64_t busy_ns;  // the sum over all threads
};

// It stands in for each stage's task in turn, and times it.
class Profile final : public Task {
 public:
  // Forgets the last program. The next one has at most so many stages.
  void start(int seats, size_t most_stages);
  // Starts the clock, and returns the stage to run in the place of this one.
  const Stage* begin_stage(const Stage& stage, size_t part);
  // Stops the clock, if it runs.
  void end_stage();
  std::vector<StageTime> times() const;

  void run(int seat, Claim& claim) const override;
  const char* name() const override { return task_->name(); }

 private:
  const Task* task_ = nullptr;
  std::vector<StageTime> times_;
  size_t stride_ = 0;                     // from one seat to the next in `busy_ns_`
  mutable std::vector<int64_t> busy_ns_;  // [seat][stage]
  bool is_in_stage_ = false;
  int64_t stage_start_ns_ = 0;
  Stage stage_;
};

}  // namespace intelgemm
