// What each thread did when, for the report's timeline. While tracing is off, no clock is read.
#pragma once

#include <vector>

#include "runtime/board.h"
#include "runtime/waiting.h"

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
  class Scope {
   public:
    Scope(Trace* trace, int seat, Activity activity, int node = 0, int64_t bytes = 0)
        : trace_(trace), event_{seat, activity, trace ? now_ns() : 0, 0, node, bytes} {}
    ~Scope() {
      if (!trace_) return;
      Log& log = trace_->logs_[size_t(event_.seat + 1)];
      event_.end_ns = now_ns();
      if (log.count < kCapacity) log.events[log.count++] = event_;
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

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

}  // namespace intelgemm
