#include "program/executor.h"

#include <utility>

#include "program/kept_programs.h"

namespace intelgemm {

struct Executor::State {
  State(const TeamConfig& config, uint64_t forks_at_birth)
      : team(config, /*forked=*/fork_count() != forks_at_birth),
        scratch(config),
        program(config, scratch),
        kept_programs(config) {}

  Team team;
  Scratch scratch;
  Program program;  // of layers, which build it for each call
  KeptPrograms kept_programs;
  std::mutex mutex;
  Predictor predictor;
  std::unique_ptr<Trace> trace;
};

void (*Executor::around_long_wait)(const std::function<void()>&) = [](const std::function<void()>& wait) {
  wait();
};

inline Executor::State& Executor::state() { return state_.get(config_, forks_at_birth_); }

Executor::Executor(TeamConfig config, std::vector<Home> homes, bool lookahead)
    : config_(std::move(config)), homes_(std::move(homes)), lookahead_(lookahead) {
  state();  // so that a refused thread is an error now, and not in the first call
}

Executor::~Executor() = default;

bool Executor::is_pinned() { return state().team.is_pinned(); }

std::vector<Event> Executor::trace(bool on) {
  State& current = state();
  const std::lock_guard lock(current.mutex);
  std::vector<Event> events;
  if (current.trace) events = current.trace->take();
  if (!on) {
    current.trace.reset();
  } else if (!current.trace) {
    current.trace = std::make_unique<Trace>(current.team.size());
  }
  return events;
}

void Executor::forget(uint64_t owner) {
  State* const current = state_.existing();
  if (!current) return;
  auto forget_and_unlock = [&] {
    const std::lock_guard lock(current->mutex, std::adopt_lock);
    current->predictor.forget();
    current->team.stop_loading();
    current->kept_programs.forget(owner);
  };
  if (current->mutex.try_lock()) return forget_and_unlock();
  around_long_wait([&] {
    current->mutex.lock();
    forget_and_unlock();
  });
}

Dispatch::Dispatch(Executor& executor)
    : executor_(executor),
      state_(executor.state()),
      lock_(state_.mutex),
      program_(state_.program),
      traced_(state_.trace.get(), kWholeCall, Activity::call) {
  program_.restart(state_.trace.get());
}

Dispatch::Dispatch(Executor& executor, const ProgramKey& key)
    : executor_(executor),
      state_(executor.state()),
      lock_(state_.mutex),
      program_(state_.kept_programs.program_for(key)),
      traced_(state_.trace.get(), kWholeCall, Activity::call) {
  program_.restart(state_.trace.get());
}

void Dispatch::run() { state_.team.run(program_); }

void Dispatch::run(Prediction& prediction, const CallObjects& objects, bool fixed_weights) {
  bool knows_next = false;
  if (executor_.lookahead_)
    knows_next = state_.predictor.visit(prediction, objects, fixed_weights ? program_.weights() : nullptr);
  if (knows_next && prediction.weights.count > 0) program_.follow_with(&prediction.weights);
  run();
  if (knows_next) {
    for (Lines lines : prediction.objects) lines.fetch();  // they arrive while the caller is away
  }
  program_.reclaim();
}

void Dispatch::run_repeating() {
  if (executor_.lookahead_) program_.follow_with(program_.weights());
  run();
}

void Dispatch::load_ahead() {
  if (const Lookahead* weights = program_.weights()) state_.team.suggest(*weights);
}

}  // namespace intelgemm
