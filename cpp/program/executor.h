// The executor is a team of threads with the memory for its programs. It runs one program at a time.
#pragma once

#include <array>
#include <mutex>

#include "program/program.h"
#include "runtime/arena.h"
#include "runtime/per_process.h"

namespace intelgemm {

// The objects that a call reads before it gets to its weights, such as the layer and its slabs. They are
// worth prefetching, since a model's weights have pushed them out of the caches since the last token.
using CallObjects = std::array<Lines, 4>;

// What came after a layer the last time. Each layer holds its own, so reading it costs no further miss.
struct Prediction {
  const Prediction* next = nullptr;  // identifies the next layer, which may be gone, so it is only compared
  uint64_t era = 0;                  // see Predictor::forget
  bool repeated = false;             // the same layer came next the last two times
  CallObjects objects;
  Lookahead weights;

  void keep(const Lookahead& next_weights) {
    weights = next_weights;
    weights.next = nullptr;
    if (size_t(weights.count) > std::size(few_spans)) many_spans.resize(size_t(weights.count));
    Span* const spans = size_t(weights.count) > std::size(few_spans) ? many_spans.data() : few_spans;
    weights.spans = spans;
    std::copy_n(next_weights.spans, weights.count, spans);
  }

  Span few_spans[3];  // a slab for each of a socket's nodes
  std::vector<Span> many_spans;
};

// Predicts which layer will be called next. Decode calls the same layers in the same order for every
// token, so the layer that followed the last time will most likely follow again.
class Predictor {
 public:
  // Notes that the layer which holds `own` runs now, and starts with `weights`. Returns whether `own` can
  // be trusted. That needs the same next layer twice in a row, so a random order loads nothing.
  bool visit(Prediction& own, const CallObjects& objects, const Lookahead* weights) {
    if (previous_) {
      previous_->repeated = previous_->next == &own && previous_->era == era_;
      previous_->next = &own;
      previous_->era = era_;
      previous_->objects = objects;
      previous_->weights.count = 0;
      if (weights && previous_->repeated) previous_->keep(*weights);
    }
    previous_ = &own;
    return own.repeated && own.era == era_ && own.next != &own;
  }

  // For when a layer is freed. Any prediction may point to it, so a new era starts, and predictions from
  // an earlier era do not count. They are learnt again within two tokens.
  void forget() {
    previous_ = nullptr;
    era_ = new_era();
  }

 private:
  // Never reused, not even by the Predictor that replaces this one after a fork.
  static uint64_t new_era() {
    static std::atomic<uint64_t> eras{0};
    return ++eras;
  }

  Prediction* previous_ = nullptr;
  uint64_t era_ = new_era();
};

class Executor {
 public:
  // `homes` says where each of the team's nodes keeps its weights.
  Executor(TeamConfig config, std::vector<Home> homes, bool lookahead)
      : config_(std::move(config)), homes_(std::move(homes)), lookahead_(lookahead) {
    state();  // so that a refused thread is an error now, and not in the first call
  }

  const TeamConfig& config() const { return config_; }
  const std::vector<Home>& homes() const { return homes_; }
  // Whether look-ahead goes on from one call to the next.
  void set_lookahead(bool on) { lookahead_ = on; }
  // Call it before freeing weights or a Prediction. When it returns, no thread will touch them.
  void forget() {
    State* state = state_.existing();
    if (!state) return;
    auto forget_all = [&] {
      std::lock_guard lock(state->mutex, std::adopt_lock);
      state->predictor.forget();
      state->team.stop_loading();
    };
    if (state->mutex.try_lock()) return forget_all();
    around_long_wait([&] {
      state->mutex.lock();
      forget_all();
    });
  }

  // `forget` runs through this if it must wait for another thread's call. Python lets go of the GIL here.
  static inline void (*around_long_wait)(const std::function<void()>&) = [](auto& wait) { wait(); };
  // Counts the matrices that are made for this team.
  uint32_t number_matrix() { return matrices_++; }
  bool is_pinned() { return state().team.is_pinned(); }
  // Turns tracing on or off, and returns the events since the last use.
  std::vector<Event> trace(bool on) {
    State& own = state();
    std::lock_guard lock(own.mutex);
    std::vector<Event> events = own.trace ? own.trace->take() : std::vector<Event>();
    if (on != bool(own.trace)) own.trace = on ? std::make_unique<Trace>(own.team.size()) : nullptr;
    return events;
  }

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

using ExecutorPtr = std::shared_ptr<Executor>;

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
  void run() { state_.team.run(program()); }
  // The same for a layer, whose look-ahead goes on into the layer that is predicted to follow. It is
  // loaded ahead in its turn only if it has `fixed_weights`, which are the same in every call.
  void run(Prediction& own, const CallObjects& objects, bool fixed_weights) {
    const bool knows_next =
        executor_.lookahead_ &&
        state_.predictor.visit(own, objects, fixed_weights ? program().weights() : nullptr);
    if (knows_next && own.weights.count > 0) program().follow_with(&own.weights);
    run();
    // These arrive while the caller is away.
    if (knows_next)
      for (Lines lines : own.objects) lines.fetch();
    program().reclaim();
  }

  // The same for a program that is run again and again, so that look-ahead goes back to its start.
  void run_repeating() {
    if (executor_.lookahead_) program().follow_with(program().weights());
    run();
  }

  // Runs nothing, and has idle workers load the program's first weights.
  void load_ahead() {
    if (const Lookahead* weights = program().weights()) state_.team.suggest(*weights);
  }

 private:
  Executor& executor_;
  Executor::State& state_;
  Program& program_;
  std::lock_guard<std::mutex> lock_;
  const Trace::Scope traced_;
};

}  // namespace intelgemm
