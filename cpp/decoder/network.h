// A whole decoder, as a list of steps. step.h has the terms.
#pragma once

#include "decoder/jobs.h"
#include "decoder/sampler.h"

namespace intelgemm {

struct NetworkParts {
  std::vector<int> buffer_widths;
  std::vector<StepPtr> steps;
  LightKnobs knobs;
  int pass_rows;  // more rows run in several passes, so that their memory is bounded
};

// The tokens that follow those which a cache holds.
struct Continuation {
  Cache* cache;
  std::vector<int32_t> tokens;
  int wanted;  // the logits of so many of the last ones
};

struct Request {
  std::vector<Continuation> sequences;
  float* logits = nullptr;
  int64_t* ns = nullptr;       // unless null, a counter for the time of each step
  Profile* profile = nullptr;  // unless null, it gets the stages of the last pass
};

// Gives the pass these sequences, and returns whether its stages fit them.
inline bool move_on(Pass& pass, const std::vector<Sequence>& sequences) {
  auto& kept = pass.sequences;
  auto is_alike = [](const Sequence& a, const Sequence& b) { return a.rows == b.rows; };
  if (!std::equal(sequences.begin(), sequences.end(), kept.begin(), kept.end(), is_alike)) return false;
  std::copy(sequences.begin(), sequences.end(), kept.begin());
  return pass.longest() <= pass.most_positions &&
         std::all_of(pass.known_jobs.begin(), pass.known_jobs.end(),
                     [](const AttentionJobs* jobs) { return jobs->fit_their_sequences(); });
}

inline void append_check(Program& program, LightKnobs knobs, View logits, std::atomic<bool>* are_bad) {
  constexpr int kPiece = 512;
  const int rows = logits.rows, count = rows * int(ceil_div(logits.columns, kPiece));
  append_loop(program, "check", count, knobs.threads_for(rows * logits.stride), [=](int, int index) {
    const int first = index / rows * kPiece, size = std::min(kPiece, logits.columns - first);
    if (!std::isfinite(knobs.kernels->amax(logits.at(index % rows, first), Dtype::float32, size)))
      are_bad[index % rows] = true;
  });
}

class Network : Uncopyable {
 public:
  Network(ExecutorPtr executor, NetworkParts parts)
      : executor_(std::move(executor)), parts_(std::move(parts)), identity_(++made_) {
    while (kept_steps_ < parts_.steps.size() && !parts_.steps[kept_steps_]->writes_logits()) ++kept_steps_;
    for (const StepPtr& step : parts_.steps) {
      row_bytes_ = std::max(row_bytes_, step->scratch_per_row());
      position_bytes_ = std::max(position_bytes_, step->scratch_per_position());
    }
    for (size_t buffer = kLogitsBuffer + 1; buffer < parts_.buffer_widths.size(); ++buffer)
      row_bytes_ += parts_.buffer_widths[buffer] * kFloatBytes;
  }

  ~Network() { executor_->forget(); }

  int vocabulary() const { return parts_.buffer_widths[kLogitsBuffer]; }
  std::unique_ptr<Cache> new_cache() const {
    auto cache = std::make_unique<Cache>();
    for (const StepPtr& step : parts_.steps) cache->add(executor_, step->state_shape());
    return cache;
  }

  Sampler new_sampler(const SamplerSettings& settings) const {
    return {executor_, parts_.knobs, vocabulary(), settings};
  }

  // The most memory that a request adds, beside its logits.
  int64_t missing_bytes(const Request& request) const {
    int64_t bytes = 0, rows = 0;
    for (const Continuation& each : request.sequences) {
      const int count = int(each.tokens.size());
      bytes += each.cache->missing_bytes(count, parts_.pass_rows);
      if (count > 1) bytes += position_bytes_ * (each.cache->length() + count);
      rows += count;
    }
    return bytes + row_bytes_ * std::max<int64_t>(std::min<int64_t>(rows, parts_.pass_rows) - most_rows_, 0);
  }

  // `between` is called between passes, and may throw. It stops after a pass in which some logits are not
  // finite, and returns the indices of their sequences.
  std::vector<size_t> run(const Request& request, void (*between)()) const {
    std::vector<int32_t> tokens;
    for (const Continuation& each : request.sequences)
      tokens.insert(tokens.end(), each.tokens.begin(), each.tokens.end());
    const int64_t rows = int64_t(tokens.size()), passes = ceil_div(rows, parts_.pass_rows);
    float* logits = request.logits;
    for (int64_t pass = 0; pass < passes; ++pass) {
      if (pass > 0) between();
      const int64_t begin = rows * pass / passes, end = rows * (pass + 1) / passes;
      std::vector<Sequence> sequences;
      std::vector<int32_t> picks;
      std::vector<size_t> owners;  // of each pick
      int64_t after = 0;
      for (const Continuation& each : request.sequences) {
        const int64_t from = std::max(begin, after);
        after += int64_t(each.tokens.size());
        const int64_t to = std::min(end, after);
        if (from >= to) continue;
        each.cache->reserve(int(to - from));
        sequences.push_back({each.cache, each.cache->length(), int(from - begin), int(to - from)});
        for (int64_t at = std::max(from, after - each.wanted); at < to; ++at) picks.push_back(at - begin);
        owners.resize(picks.size(), size_t(&each - request.sequences.data()));
      }
      std::vector<std::atomic<bool>> are_bad(picks.size());
      run_pass(sequences, tokens.data() + begin, picks, logits, are_bad.data(), request);
      logits += int64_t(picks.size()) * vocabulary();
      for (const Sequence& sequence : sequences) sequence.cache->advance(sequence.rows);
      std::vector<size_t> failed;
      for (size_t row = 0; row < owners.size(); ++row)
        if (are_bad[row] && (failed.empty() || failed.back() != owners[row])) failed.push_back(owners[row]);
      if (!failed.empty()) return failed;
    }
    // The end of a prompt is where a sequence is the likeliest to be cut back to.
    for (const Continuation& each : request.sequences)
      if (each.tokens.size() > kUndoTokens) each.cache->snapshot(each.cache->length());
    return {};
  }

 private:
  // Row i of `logits` gets those of row picks[i], and are_bad[i] is set unless they are all finite.
  void run_pass(const std::vector<Sequence>& sequences, const int32_t* tokens,
                const std::vector<int32_t>& picks, float* logits, std::atomic<bool>* are_bad,
                const Request& request) const {
    Dispatch dispatch(*executor_, true);
    Program& program = dispatch.program();
    auto* pass = static_cast<Pass*>(program.kept_for(identity_));
    if (!pass || !move_on(*pass, sequences)) pass = &start_pass(program, sequences);
    pass->tokens = tokens;
    pass->picks = picks.data();
    pass->buffers[kLogitsBuffer] = {reinterpret_cast<uint8_t*>(logits), vocabulary() * kFloatBytes,
                                    int(picks.size()), vocabulary(), Dtype::float32};
    append_steps(program, *pass, kept_steps_, parts_.steps.size());
    if (!picks.empty()) append_check(program, parts_.knobs, pass->buffers[kLogitsBuffer], are_bad);
    program.time_into(request.ns);
    program.profile_into(request.profile);
    dispatch.run_repeating();
  }

  Pass& start_pass(Program& program, const std::vector<Sequence>& sequences) const {
    program.start_keeping();
    const size_t count = parts_.buffer_widths.size();
    std::pmr::vector<Sequence> own(sequences.begin(), sequences.end(), program.memory());
    std::pmr::vector<const AttentionJobs*> jobs(program.memory());
    Pass& pass = program.make<Pass>(Pass{parts_.knobs, parts_.steps, std::move(own), std::move(jobs),
                                         program.array<View>(count), int(count)});
    for (size_t buffer = kLogitsBuffer + 1; buffer < count; ++buffer)
      pass.buffers[buffer] = program.floats(pass.rows(), parts_.buffer_widths[buffer]);
    if (pass.rows() > most_rows_) most_rows_ = pass.rows();
    append_steps(program, pass, 0, kept_steps_);
    program.keep(identity_, &pass);
    return pass;
  }

  void append_steps(Program& program, Pass& pass, size_t first, size_t end) const {
    const Program::Mark mark = program.mark();
    for (size_t step = first; step < end; ++step) {
      pass.step = step;
      program.start_part(step);
      parts_.steps[step]->append(program, pass);
      program.rewind(mark);
    }
  }

  static inline std::atomic<uint64_t> made_{0};
  const ExecutorPtr executor_;
  const NetworkParts parts_;
  const uint64_t identity_;
  size_t kept_steps_ = 0;
  int64_t row_bytes_ = 0;  // of buffers and scratch
  int64_t position_bytes_ = 0;
  mutable std::atomic<int> most_rows_{0};  // of any pass so far, for which the team has that memory already
};

}  // namespace intelgemm
