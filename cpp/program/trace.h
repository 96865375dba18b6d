// What each thread did when, for the report's timeline. While tracing is off, no clock is read.
#pragma once

#include "runtime/team.h"

namespace intelgemm {

enum class Activity : int { call, quantize, stream, reduce };
constexpr const char* kActivityNames[] = {"call", "quantize", "stream", "reduce"};

struct Event {
  int seat;  // -1 for the call as a whole
  Activity activity;
  int64_t start_ns, end_ns;
  int node;       // where the weights that it read lie, among the team's nodes
  int64_t bytes;  // of those
};

class Trace {
 public:
  explicit Trace(int seats) : logs_(size_t(seats) + 1) {}

  // Records its own lifetime.
  class Scope : Uncopyable {
   public:
    Scope(Trace* trace, int seat, Activity activity, int node = 0, int64_t bytes = 0)
        : trace_(trace), event_{seat, activity, trace ? now_ns() : 0, 0, node, bytes} {}
    ~Scope() {
      if (!trace_) return;
      Log& log = trace_->logs_[event_.seat + 1];
      event_.end_ns = now_ns();
      if (log.count < kCapacity) log.events[log.count++] = event_;
    }

   private:
    Trace* trace_;
    Event event_;
  };

  // Empties the logs.
  std::vector<Event> take() {
    std::vector<Event> all;
    for (Log& log : logs_) {
      all.insert(all.end(), log.events, log.events + log.count);
      log.count = 0;
    }
    return all;
  }

 private:
  static constexpr int kCapacity = 4096;
  struct alignas(kLinePair) Log {
    int count = 0;
    Event events[kCapacity];
  };
  std::vector<Log> logs_;
};

// The time of each stage of a program, and how much of it the threads worked.
struct StageTime {
  size_t part;
  const char* name;
  int shares;
  int64_t bytes, ns;
  int64_t busy_ns;  // the sum over all threads
};

class Profile final : public Task {
 public:
  // Forgets the last program. The next one has at most so many stages.
  void start(int seats, size_t most_stages) {
    times_.clear();
    stride_ = size_t(round_up(int64_t(most_stages), kLinePair / int64_t(sizeof(int64_t))));
    busy_ns_.assign(size_t(seats) * stride_, 0);
  }
  // The same stage, with a task that times the other.
  const Stage* timed(const Stage& stage, size_t part) {
    INTELGEMM_ASSERT(times_.size() < stride_);
    times_.push_back({part, stage.task->name(), stage.shares, stage.bytes, -now_ns(), 0});
    task_ = stage.task;
    stage_ = stage;
    stage_.task = this;
    is_open_ = true;
    return &stage_;
  }
  void end_stage() {
    if (std::exchange(is_open_, false)) times_.back().ns += now_ns();
  }

  std::vector<StageTime> times() const {
    std::vector<StageTime> times = times_;
    for (size_t first = 0; first < busy_ns_.size(); first += stride_)
      for (size_t index = 0; index < times.size(); ++index) times[index].busy_ns += busy_ns_[first + index];
    return times;
  }

  void run(int seat, Claim& claim) const override {
    const int64_t start = now_ns() - claim.loader().waited_ns();
    task_->run(seat, claim);
    busy_ns_[size_t(seat) * stride_ + times_.size() - 1] += now_ns() - claim.loader().waited_ns() - start;
  }
  const char* name() const override { return task_->name(); }

 private:
  const Task* task_ = nullptr;
  std::vector<StageTime> times_;
  size_t stride_ = 0;
  mutable std::vector<int64_t> busy_ns_;  // [seat][stage]
  bool is_open_ = false;
  Stage stage_;
};

}  // namespace intelgemm
