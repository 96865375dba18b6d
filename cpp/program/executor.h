// The executor is a team of threads with the memory for its programs. It runs one program at a time.
#pragma once

#include <functional>
#include <mutex>

#include "program/predictor.h"
#include "program/program.h"
#include "runtime/arena.h"
#include "runtime/per_process.h"

namespace intelgemm {

class Executor {
 public:
  // `homes` says where each of the team's nodes keeps its weights.
  Executor(TeamConfig config, std::vector<Home> homes, bool lookahead);

  const TeamConfig& config() const { return config_; }
  const std::vector<Home>& homes() const { return homes_; }
  // Whether look-ahead goes on from one call to the next.
  void set_lookahead(bool on) { lookahead_ = on; }
  // Call it before freeing weights or a Prediction. When it returns, no thread will touch them.
  void forget();
  // `forget` runs through this if it must wait for another thread's call. Python lets go of the GIL here.
  static inline void (*around_long_wait)(const std::function<void()>&) =
      [](const std::function<void()>& wait) { wait(); };
  // Counts the matrices that are made for this team.
  uint32_t next_matrix_number() { return matrices_++; }
  bool is_pinned() { return state().team.is_pinned(); }
  // Turns tracing on or off, and returns the events since the last use.
  std::vector<Event> trace(bool on);

 private:
  friend class Dispatch;
  struct State {
    State(const TeamConfig& config, uint64_t forks_at_birth)
        : team(config, fork_count() != forks_at_birth), program(config), decoders_program(config) {}
    Team team;
    Program program, decoders_program;  // two, so that other calls between tokens spoil nothing that is kept
    std::mutex mutex;
    Predictor predictor;
    std::unique_ptr<Trace> trace;
  };
  State& state() { return state_.get(config_, forks_at_birth_); }

  const TeamConfig config_;
  const std::vector<Home> homes_;
  std::atomic<bool> lookahead_;
  std::atomic<uint32_t> matrices_{0};
  const uint64_t forks_at_birth_ = fork_count();
  PerProcess<State> state_;
};

// Holds the team while it lives. Append stages to its program, and then `run` them.
class Dispatch {
 public:
  explicit Dispatch(Executor& executor, bool is_decoders = false)
      : executor_(executor),
        state_(executor.state()),
        program_(is_decoders ? state_.decoders_program : state_.program),
        lock_(state_.mutex),
        traced_(state_.trace.get(), -1, Activity::call) {
    program_.restart(state_.trace.get());
  }

  Program& program() { return program_; }
  void run();
  // The same for a layer, whose look-ahead goes on into the layer that is predicted to follow. It is
  // loaded ahead in its turn only if it has `fixed_weights`, which are the same in every call.
  void run(Prediction& own, const CallObjects& objects, bool fixed_weights);
  // The same for a program that is run again and again, so that look-ahead goes back to its start.
  void run_repeating();
  // Runs nothing, and has idle workers load the program's first weights.
  void load_ahead();

 private:
  Executor& executor_;
  Executor::State& state_;
  Program& program_;
  std::lock_guard<std::mutex> lock_;
  const Trace::Scope traced_;
};

}  // namespace intelgemm
