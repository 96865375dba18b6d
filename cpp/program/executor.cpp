#include "program/executor.h"

namespace intelgemm {

Executor::Executor(TeamConfig config, std::vector<Home> homes, bool lookahead)
    : config_(std::move(config)), homes_(std::move(homes)), lookahead_(lookahead) {
  state();  // so that a refused thread is an error now, and not in the first call
}

void Executor::forget() {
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

std::vector<Event> Executor::trace(bool on) {
  State& own = state();
  std::lock_guard lock(own.mutex);
  std::vector<Event> events = own.trace ? own.trace->take() : std::vector<Event>();
  if (on != bool(own.trace)) own.trace = on ? std::make_unique<Trace>(own.team.size()) : nullptr;
  return events;
}

void Dispatch::run() { state_.team.run(program()); }

void Dispatch::run(Prediction& own, const CallObjects& objects, bool fixed_weights) {
  const bool knows_next = executor_.lookahead_ &&
                          state_.predictor.visit(own, objects, fixed_weights ? program().weights() : nullptr);
  if (knows_next && own.weights.count > 0) program().follow_with(&own.weights);
  run();
  // These arrive while the caller is away.
  if (knows_next) {
    for (Lines lines : own.objects) lines.fetch();
  }
  program().reclaim();
}

void Dispatch::run_repeating() {
  if (executor_.lookahead_) program().follow_with(program().weights());
  run();
}

void Dispatch::load_ahead() {
  if (const Lookahead* weights = program().weights()) state_.team.suggest(*weights);
}

}  // namespace intelgemm
