#include "decoder/network.h"

#include <algorithm>
#include <cmath>
#include <memory_resource>
#include <optional>
#include <stdexcept>
#include <utility>

#include "base/view.h"
#include "decoder/attention_schedule.h"
#include "decoder/state.h"
#include "kernels/kernels.h"
#include "program/executor.h"
#include "program/kept_programs.h"
#include "program/program.h"

namespace intelgemm {
namespace {

// Never 0, and never reused, as an address might be.
uint64_t new_identity() {
  static std::atomic<uint64_t> made{0};
  return ++made;
}

// Passes of the same shape can share a program: they have as many rows and steps, and the same inputs and
// outputs.
std::vector<int> shape_of(int rows, size_t steps, const Exchange* exchange) {
  std::vector<int> shape = {rows, int(steps)};
  if (!exchange) return shape;
  for (const float* input : exchange->inputs) shape.push_back(input != nullptr);
  for (const float* output : exchange->outputs) shape.push_back(output != nullptr);
  return shape;
}

// Gives a pass of their shape these sequences, and returns whether all its stages fit them.
bool give_sequences(Pass& pass, const std::vector<Sequence>& sequences) {
  auto have_equal_rows = [](const Sequence& a, const Sequence& b) { return a.rows == b.rows; };
  const bool is_cut_alike = std::equal(sequences.begin(), sequences.end(), pass.sequences.begin(),
                                       pass.sequences.end(), have_equal_rows);
  // In place, since the stages point to them.
  pass.sequences.assign(sequences.begin(), sequences.end());
  if (!is_cut_alike || pass.longest() > pass.most_positions) return false;
  for (const AttentionSchedule* schedule : pass.schedules)
    if (!schedule->fits_its_sequences()) return false;
  return true;
}

// Appends the stage that sets is_bad[row] unless all the row's logits are finite.
void append_check(Program& program, const LightKnobs& knobs, View logits, std::atomic<bool>* is_bad) {
  static constexpr int kColumnsAtOnce = 512;
  auto check = [&kernels = *knobs.kernels, logits, is_bad](int /*seat*/, int index) {
    const int row = index % logits.rows;
    const int first = index / logits.rows * kColumnsAtOnce;
    const int count = std::min(kColumnsAtOnce, logits.columns - first);
    if (!std::isfinite(kernels.amax(logits.at(row, first), Dtype::float32, count))) is_bad[row] = true;
  };
  const int count = logits.rows * int(ceil_div(logits.columns, kColumnsAtOnce));
  append_loop(program, "check", count, knobs.threads_for(logits.rows * logits.stride), check);
}

}  // namespace

// The part of a batch that one pass takes.
struct Network::Slice {
  // Takes the rows [begin, end) of all the continuations, laid end to end. The rows before have been run.
  Slice(const ForwardBatch& batch, int64_t begin, int64_t end, float* logits, bool are_rows_cached)
      : first_row(begin), logits(logits) {
    int64_t its_end = 0;
    for (size_t index = 0; index < batch.continuations.size(); ++index) {
      const Continuation& continuation = batch.continuations[index];
      const int64_t its_begin = its_end;
      its_end += int64_t(continuation.tokens.size());
      const int64_t from = std::max(begin, its_begin);
      const int64_t to = std::min(end, its_end);
      if (from >= to) continue;

      sequences.push_back(
          {.cache = continuation.cache,
           .position = continuation.cache->length() - (are_rows_cached ? int(its_end - from) : 0),
           .first_row = int(from - begin),
           .rows = int(to - from)});
      const auto first_token = continuation.tokens.begin() + (from - its_begin);
      tokens.insert(tokens.end(), first_token, first_token + (to - from));
      for (int64_t row = std::max(from, its_end - continuation.logit_rows); row < to; ++row) {
        logit_rows.push_back(int32_t(row - begin));
        logit_owners.push_back(index);
      }
    }
  }

  int64_t first_row;  // of the batch
  std::vector<Sequence> sequences;
  std::vector<int32_t> tokens;
  std::vector<int32_t> logit_rows;   // the rows whose logits are wanted
  std::vector<size_t> logit_owners;  // the continuation of each of those
  float* logits;                     // where they go
};

Network::Network(std::shared_ptr<Executor> executor, NetworkParts parts)
    : executor_(std::move(executor)), parts_(std::move(parts)), identity_(new_identity()) {
  while (kept_steps_ < parts_.steps.size() && !parts_.steps[kept_steps_]->writes_logits()) ++kept_steps_;
  for (size_t step = 0; step < parts_.steps.size(); ++step)
    if (parts_.steps[step]->state_shape()) remembering_steps_ = step + 1;
  for (const StepPtr& step : parts_.steps) {
    row_bytes_ = std::max(row_bytes_, step->scratch_per_row());
    position_bytes_ = std::max(position_bytes_, step->scratch_per_position());
  }
  for (size_t buffer = kLogitsBuffer + 1; buffer < parts_.buffer_widths.size(); ++buffer)
    row_bytes_ += parts_.buffer_widths[buffer] * kFloatBytes;
}

// Idle threads may still be loading its weights ahead.
Network::~Network() { executor_->forget(identity_); }

std::unique_ptr<Cache> Network::new_cache() const {
  std::vector<std::optional<State>> states(parts_.steps.size());
  for (size_t step = 0; step < states.size(); ++step) {
    const std::optional<StateShape> shape = parts_.steps[step]->state_shape();
    if (shape) states[step].emplace(executor_, *shape);
  }
  return std::make_unique<Cache>(std::move(states));
}

Exchange Network::empty_exchange() const {
  return {.inputs = std::vector<const float*>(parts_.inputs.size()),
          .outputs = std::vector<float*>(parts_.outputs.size())};
}

std::unique_ptr<Sampler> Network::new_sampler(const SamplerSettings& settings) const {
  return make_sampler(executor_, parts_.knobs, vocabulary(), settings);
}

int64_t Network::missing_bytes(const ForwardBatch& batch) const {
  int64_t bytes = 0;
  int64_t rows = 0;
  for (const Continuation& continuation : batch.continuations) {
    const int count = int(continuation.tokens.size());
    if (!parts_.only_reads_caches) bytes += continuation.cache->missing_bytes(count, parts_.pass_rows);
    if (count > 1) bytes += position_bytes_ * (continuation.cache->length() + count);
    rows += count;
  }
  const int64_t further_rows = std::min<int64_t>(rows, parts_.pass_rows) - most_rows_;
  return bytes + row_bytes_ * std::max<int64_t>(further_rows, 0);
}

void Network::require_runnable(const ForwardBatch& batch) const {
  for (size_t index = 0; index < parts_.inputs.size(); ++index) {
    const bool is_given = batch.exchange && batch.exchange->inputs.at(index);
    if (parts_.inputs[index].is_required && !is_given)
      throw std::invalid_argument("the network needs its input " + parts_.inputs[index].name);
  }
  for (const Continuation& continuation : batch.continuations) {
    if (parts_.only_reads_caches && (continuation.tokens.size() != 1 || continuation.cache->length() == 0))
      throw std::invalid_argument("the network takes one token for each cache, and no empty cache");
    if (std::count(continuation.tokens.begin(), continuation.tokens.end(), kGivenRow))
      throw std::invalid_argument(
          "the cache has lost rows that came from an input, and cannot run them again");
  }
}

std::vector<size_t> Network::run(const ForwardBatch& batch, void (*between_passes)()) const {
  require_runnable(batch);
  int64_t rows = 0;
  for (const Continuation& continuation : batch.continuations) rows += int64_t(continuation.tokens.size());
  const int64_t passes = ceil_div(rows, parts_.pass_rows);

  float* logits = batch.logits;
  for (int64_t pass = 0; pass < passes; ++pass) {
    if (pass > 0) between_passes();
    const Slice slice(batch, rows * pass / passes, rows * (pass + 1) / passes, logits,
                      parts_.only_reads_caches);
    const std::vector<size_t> failed =
        parts_.only_reads_caches ? run_pass(slice, batch) : extend_caches(slice, batch);
    if (!failed.empty()) return failed;
    logits += int64_t(slice.logit_rows.size()) * vocabulary();
  }

  // The end of a prompt is where a sequence is the likeliest to be cut back to.
  for (const Continuation& continuation : batch.continuations)
    if (continuation.tokens.size() > kUndoTokens) continuation.cache->snapshot(continuation.cache->length());
  return {};
}

// As run_pass, and the caches gain the rows.
std::vector<size_t> Network::extend_caches(const Slice& slice, const ForwardBatch& batch) const {
  for (const Sequence& sequence : slice.sequences) sequence.cache->reserve(sequence.rows);
  std::vector<size_t> failed = run_pass(slice, batch);
  for (const Sequence& sequence : slice.sequences) sequence.cache->advance(sequence.rows);
  return failed;
}

// Returns the indices of the continuations in which some logits are not finite.
std::vector<size_t> Network::run_pass(const Slice& slice, const ForwardBatch& batch) const {
  const View logits = {.data = reinterpret_cast<uint8_t*>(slice.logits),
                       .stride = vocabulary() * kFloatBytes,
                       .rows = int(slice.logit_rows.size()),
                       .columns = vocabulary(),
                       .dtype = Dtype::float32};
  std::vector<std::atomic<bool>> is_bad(slice.logit_rows.size());

  const size_t steps = steps_needed(slice, batch);
  const size_t kept_steps = std::min(steps, kept_steps_);
  const int rows = int(slice.tokens.size());
  Dispatch dispatch(*executor_, {.owner = identity_, .shape = shape_of(rows, steps, batch.exchange)});
  Program& program = dispatch.program();
  auto* const kept = static_cast<Pass*>(program.kept_notes());
  Pass& pass = kept ? *kept : fix_new_pass(program, slice, batch.exchange, kept_steps);
  pass.exchange = batch.exchange;
  const bool do_stages_fit = give_sequences(pass, slice.sequences);
  if (!kept || !do_stages_fit) refit(program, pass, kept_steps);
  pass.first_batch_row = slice.first_row;
  pass.tokens = slice.tokens.data();
  pass.logit_rows = slice.logit_rows.data();
  pass.buffers[kLogitsBuffer] = logits;
  append_steps(program, pass, kept_steps, steps, Stages::all);
  if (logits.rows > 0) append_check(program, parts_.knobs, logits, is_bad.data());
  program.time_into(batch.step_ns);
  program.profile_into(batch.profile);
  dispatch.run_repeating();

  std::vector<size_t> failed;
  for (size_t row = 0; row < is_bad.size(); ++row)
    if (is_bad[row]) failed.push_back(slice.logit_owners[row]);
  failed.erase(std::unique(failed.begin(), failed.end()), failed.end());
  return failed;
}

// A pass that gives nothing out only has to fill the caches. But where steps are timed, a few layers may
// stand for many, so all of them run.
size_t Network::steps_needed(const Slice& slice, const ForwardBatch& batch) const {
  if (!slice.logit_rows.empty() || batch.step_ns) return parts_.steps.size();
  const Exchange* const exchange = batch.exchange;
  size_t steps = remembering_steps_;
  for (size_t index = 0; exchange && index < parts_.outputs.size(); ++index)
    if (exchange->outputs.at(index)) steps = std::max(steps, parts_.outputs[index].step + 1);
  return steps;
}

// Replaces what the program keeps by a pass for so many rows, with the fixed stages of its first steps.
Pass& Network::fix_new_pass(Program& program, const Slice& slice, const Exchange* exchange,
                            size_t steps) const {
  ++programs_built_;
  program.start_fixing();
  const size_t buffer_count = parts_.buffer_widths.size();
  Pass& pass =
      program.make<Pass>(Pass{.knobs = parts_.knobs,
                              .steps = parts_.steps,
                              .sequences = std::pmr::vector<Sequence>(program.memory()),
                              .schedules = std::pmr::vector<const AttentionSchedule*>(program.memory()),
                              .buffers = program.array<View>(buffer_count),
                              .buffer_count = int(buffer_count),
                              .exchange = exchange});
  pass.sequences.assign(slice.sequences.begin(), slice.sequences.end());
  for (size_t buffer = kLogitsBuffer + 1; buffer < buffer_count; ++buffer)
    pass.buffers[buffer] = program.floats(pass.rows(), parts_.buffer_widths[buffer]);
  if (pass.rows() > most_rows_) most_rows_ = pass.rows();
  append_steps(program, pass, 0, steps, Stages::fixed);
  program.fix(&pass);
  return pass;
}

void Network::refit(Program& program, Pass& pass, size_t steps) const {
  program.start_refitting();
  pass.schedules.clear();
  pass.most_positions = kMaxPositions;
  append_steps(program, pass, 0, steps, Stages::fitted);
  program.keep();
}

// Each step takes its scratch from the same floats.
void Network::append_steps(Program& program, Pass& pass, size_t first, size_t end, Stages wanted) const {
  const Program::Mark mark = program.mark();
  for (size_t index = first; index < end; ++index) {
    const Step& step = *parts_.steps[index];
    pass.step = index;
    program.start_part(index);
    const bool is_replaced = wanted != Stages::fitted && pass.exchange && append_exchange(program, pass);
    const Stages its_kind = step.follows_sequences() ? Stages::fitted : Stages::fixed;
    if (!is_replaced && (wanted == Stages::all || wanted == its_kind)) step.append(program, pass);
    program.rewind(mark);
  }
}

// Appends the outputs that are wanted before the pass's step. Returns whether an input takes that step's
// place.
bool Network::append_exchange(Program& program, const Pass& pass) const {
  for (size_t index = 0; index < parts_.outputs.size(); ++index) {
    const NetworkOutput& output = parts_.outputs[index];
    if (output.step == pass.step && pass.exchange->outputs.at(index))
      append_output(program, pass, output, index);
  }
  for (size_t index = 0; index < parts_.inputs.size(); ++index) {
    const NetworkInput& input = parts_.inputs[index];
    if (input.step != pass.step || !pass.exchange->inputs.at(index)) continue;
    append_input(program, pass, input, index);
    return true;
  }
  return false;
}

}  // namespace intelgemm
