// A whole decoder, as a list of steps. step.h has the terms.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/sizes.h"
#include "decoder/cache.h"
#include "decoder/exchange.h"
#include "decoder/sampler.h"
#include "decoder/step.h"
#include "schedule/knobs.h"

namespace intelgemm {

class Executor;
class Profile;

struct NetworkParts {
  std::vector<int> buffer_widths = {};
  std::vector<StepPtr> steps = {};
  LightKnobs knobs = {};
  int pass_rows = 1;  // more rows run in several passes, so that their memory is bounded
  // It is given another network's caches, and changes none. Its rows take their last positions.
  bool only_reads_caches = false;
  std::vector<NetworkInput> inputs = {};
  std::vector<NetworkOutput> outputs = {};
};

// The tokens that follow those which a cache holds.
struct Continuation {
  Cache* cache = nullptr;
  std::vector<int32_t> tokens = {};
  int logit_rows = 0;  // the logits of so many of the last tokens are wanted
};

// What one call takes through the network, and where its results go.
struct ForwardBatch {
  std::vector<Continuation> continuations = {};
  float* logits = nullptr;             // the wanted rows of each continuation in turn
  int64_t* step_ns = nullptr;          // unless null, a counter for the time of each step
  Profile* profile = nullptr;          // unless null, it gets the stages of the last pass
  const Exchange* exchange = nullptr;  // null if it has no inputs or outputs
};

class Network : Uncopyable {
 public:
  Network(std::shared_ptr<Executor> executor, NetworkParts parts);
  ~Network();

  int vocabulary() const { return parts_.buffer_widths[kLogitsBuffer]; }
  std::unique_ptr<Cache> new_cache() const;
  // One that uses none of its inputs and outputs.
  Exchange empty_exchange() const;
  std::unique_ptr<Sampler> new_sampler(const SamplerSettings& settings) const;

  // The most memory that running a batch adds, beside its logits.
  int64_t missing_bytes(const ForwardBatch& batch) const;
  // Adds the tokens to their caches, and writes the logits. It stops after a pass in which some logits are
  // not finite, and returns the indices of their continuations. `between_passes` may throw.
  std::vector<size_t> run(const ForwardBatch& batch, void (*between_passes)()) const;
  // How often it has had to build a program. It keeps one for each of the last few numbers of rows.
  int64_t programs_built() const { return programs_built_; }

 private:
  struct Slice;
  enum class Stages : uint8_t { fixed, fitted, all };

  void require_runnable(const ForwardBatch& batch) const;
  std::vector<size_t> extend_caches(const Slice& slice, const ForwardBatch& batch) const;
  std::vector<size_t> run_pass(const Slice& slice, const ForwardBatch& batch) const;
  size_t steps_needed(const Slice& slice, const ForwardBatch& batch) const;
  Pass& fix_new_pass(Program& program, const Slice& slice, const Exchange* exchange, size_t steps) const;
  void refit(Program& program, Pass& pass, size_t steps) const;
  void append_steps(Program& program, Pass& pass, size_t first, size_t end, Stages wanted) const;
  bool append_exchange(Program& program, const Pass& pass) const;

  const std::shared_ptr<Executor> executor_;
  const NetworkParts parts_;
  const uint64_t identity_;       // under which the executor keeps its programs
  size_t kept_steps_ = 0;         // those before the first that writes logits
  size_t remembering_steps_ = 0;  // those up to the last that has a state
  int64_t row_bytes_ = 0;         // of buffers and scratch
  int64_t position_bytes_ = 0;
  mutable std::atomic<int64_t> programs_built_{0};
  mutable std::atomic<int> most_rows_{0};  // of any pass so far, for which the team has that memory already
};

}  // namespace intelgemm
