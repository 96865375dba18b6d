// What each thread did when, for the report's timeline. While tracing is off, no clock is read.
#pragma once

#include <cstdint>
#include <vector>

#include "base/sizes.h"
#include "runtime/waiting.h"

namespace intelgemm {

enum class Activity : int { call, quantize, stream, reduce };
constexpr const char* kActivityNames[] = {"call", "quantize", "stream", "reduce"};

constexpr int kWholeCall = -1;  // in the place of a seat

struct Event {
  int seat;
  Activity activity;
  int64_t start_ns;
  int64_t end_ns;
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
        : trace_(trace),
          event_{.seat = seat,
                 .activity = activity,
                 .start_ns = trace ? now_ns() : 0,
                 .end_ns = 0,
                 .node = node,
                 .bytes = bytes} {}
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

  // Returns all the events, and empties the logs.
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
  std::vector<Log> logs_;  // that of whole calls, and then one for each seat
};

}  // namespace intelgemm
