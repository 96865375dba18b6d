#include "ops/executor.h"

namespace intelgemm {

Executor::Executor(TeamConfig config, std::vector<Home> homes, bool lookahead)
    : config_(std::move(config)), homes_(std::move(homes)), lookahead_(lookahead && !config_.openmp) {
  state();  // so that a refused thread is an error now, and not in the first call
}

void Executor::forget() {
  State* state = state_.existing();
  if (!state) return;
  std::lock_guard lock(state->mutex);
  state->order.forget();
  state->team.stop_loading();
}

std::vector<Event> Executor::trace(bool on) {
  State& own = state();
  std::lock_guard lock(own.mutex);
  std::vector<Event> events = own.trace ? own.trace->take() : std::vector<Event>();
  if (on != bool(own.trace)) own.trace = on ? std::make_unique<Trace>(own.team.size()) : nullptr;
  return events;
}

Phase& Call::add_phase(const Plan& plan, int planes) {
  Phase& phase = state_.phases[phases_++];
  phase.begin(plan, planes, state_.trace.get());
  return phase;
}

void Call::run(Successor& layer, const Records& records, bool predictable, const Stage* closing) {
  Phase* const phases = state_.phases;
  for (int i = 0; i < phases_; ++i) phases[i].seal();
  const Lookahead* weights = predictable && phases_ > 0 ? &phases[0].weights() : nullptr;
  const bool knows_next = executor_.lookahead_ && state_.order.visit(layer, records, weights);
  // A phase may quantize in a stage of its own, and one more closes the call.
  Stage stages[2 * Executor::kMaxPhases + 1], *end = stages;
  for (int i = 0; i < phases_; ++i)
    end = phases[i].stages(end, i + 1 < phases_ ? &phases[i + 1].weights() : nullptr);
  if (closing) *end++ = *closing;
  end[-1].then = knows_next && layer.weights.count > 0 ? &layer.weights : nullptr;
  state_.team.run(stages, int(end - stages));
  // These arrive while the caller is away.
  if (knows_next) {
    for (Lines lines : layer.records) lines.fetch();
  }
  for (int i = 0; i < phases_; ++i) phases[i].reclaim();
}

void Call::prefetch() {
  state_.phases[0].seal();
  state_.team.suggest(state_.phases[0].weights(), true);
}

}  // namespace intelgemm
