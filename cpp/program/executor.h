// The executor is a team of threads with the memory for its programs. It runs one program at a time.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "program/predictor.h"
#include "program/program.h"
#include "program/trace.h"
#include "runtime/arena.h"
#include "runtime/per_process.h"
#include "runtime/team.h"
#include "runtime/team_config.h"

namespace intelgemm {

struct ProgramKey;

class Executor {
 public:
  // `homes` says where each of the team's nodes keeps its weights. Throws if a thread cannot start.
  Executor(TeamConfig config, std::vector<Home> homes, bool lookahead);
  ~Executor();

  const TeamConfig& config() const { return config_; }
  const std::vector<Home>& homes() const { return homes_; }
  bool is_pinned();
  // Whether look-ahead goes on from one call to the next.
  void set_lookahead(bool on) { lookahead_ = on; }
  // Counts the matrices that are made for this team.
  uint32_t number_matrix() { return matrices_++; }
  // Turns tracing on or off, and returns the events since the last use.
  std::vector<Event> trace(bool on);

  // Stops all look-ahead. Call it before freeing weights or a Prediction: when it returns, no thread will
  // touch them. It also frees the programs that are kept for `owner`.
  void forget(uint64_t owner = 0);
  // `forget` runs through this if it must wait for another thread's call. Python lets go of the GIL here.
  static void (*around_long_wait)(const std::function<void()>& wait);

 private:
  friend class Dispatch;
  // What a forked child makes anew.
  struct State;
  State& state();

  const TeamConfig config_;
  const std::vector<Home> homes_;
  std::atomic<bool> lookahead_;
  std::atomic<uint32_t> matrices_{0};
  const uint64_t forks_at_birth_ = fork_count();
  PerProcess<State> state_;
};

using ExecutorPtr = std::shared_ptr<Executor>;

// Holds the team while it lives. Append stages to its program, and then `run` them.
class Dispatch {
 public:
  explicit Dispatch(Executor& executor);
  // With a program that keeps its stages for later dispatches of the same key.
  Dispatch(Executor& executor, const ProgramKey& key);

  Program& program() { return program_; }
  void run();
  // The same for a layer, whose look-ahead goes on into the layer that is predicted to follow. It is
  // loaded ahead in its turn only if it has `fixed_weights`, which are the same in every call.
  void run(Prediction& prediction, const CallObjects& objects, bool fixed_weights);
  // The same for a program that is run again and again, so that look-ahead goes back to its start.
  void run_repeating();
  // Runs nothing, and has idle workers load the program's first weights.
  void load_ahead();

 private:
  Executor& executor_;
  Executor::State& state_;
  std::lock_guard<std::mutex> lock_;
  Program& program_;
  const Trace::Scope traced_;
};

}  // namespace intelgemm
