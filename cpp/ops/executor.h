// A team with its buffers. Every layer type runs through it, one call at a time.
#pragma once

#include <mutex>

#include "ops/order.h"
#include "ops/phase.h"
#include "runtime/per_process.h"

namespace intelgemm {

class Executor {
 public:
  Executor(TeamConfig config, std::vector<Home> homes, bool lookahead);

  const TeamConfig& config() const { return config_; }
  const std::vector<Home>& homes() const { return homes_; }
  void set_lookahead(bool on) { lookahead_ = on && !config_.openmp; }
  // A layer is going away.
  void forget();
  // Turns tracing on or off, and returns the events since the last use.
  std::vector<Event> trace(bool on);

 private:
  friend class Call;
  static constexpr int kMaxPhases = 2;
  struct State {
    State(const TeamConfig& config, uint64_t forks_at_birth)
        : team(config, fork_count() != forks_at_birth), phases{Phase(config), Phase(config)} {}
    Team team;
    Phase phases[kMaxPhases];
    std::mutex mutex;
    Order order;
    Pages intermediates;
    std::unique_ptr<Trace> trace;
  };
  State& state() { return state_.get(config_, forks_at_birth_); }

  const TeamConfig config_;
  const std::vector<Home> homes_;
  std::atomic<bool> lookahead_;
  const uint64_t forks_at_birth_ = fork_count();
  PerProcess<State> state_;
};

// Holds the team while it lives. Describe the phases, then `run` them in one dispatch.
class Call {
 public:
  explicit Call(Executor& executor)
      : executor_(executor),
        state_(executor.state()),
        lock_(state_.mutex),
        traced_(state_.trace.get(), -1, Activity::call) {}

  Phase& add_phase(const Plan& plan, int planes);
  // Memory for what lies between the phases. Asking again loses the contents.
  float* intermediates(int64_t count) {
    return reinterpret_cast<float*>(state_.intermediates.reserve(size_t(count) * sizeof(float), true));
  }

  // `layer` is where the layer keeps what follows it. A `closing` stage runs after the phases.
  // Unless the first phase reads the same weights every time, it is not `predictable`.
  void run(Successor& layer, const Records& records, bool predictable = true, const Stage* closing = nullptr);
  // Instead of running the first phase, has idle workers load its weights.
  void prefetch();
  // For work that is no layer's.
  void run(const Stage& stage) { state_.team.run(&stage, 1); }

 private:
  Executor& executor_;
  Executor::State& state_;
  std::lock_guard<std::mutex> lock_;
  const Trace::Scope traced_;
  int phases_ = 0;
};

}  // namespace intelgemm
