// A program is the list of stages that one dispatch runs. Ops append stages to it, and it chains their
// weights, so that threads load those while they wait.
//
// A layer's program is built afresh for each call, in memory that is kept between calls. A decoder *keeps*
// most of its stages from token to token. Those that depend only on the number of rows are *fixed*. It can
// *refit* the others, such as attention's, and leave the fixed ones as they are.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory_resource>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/assert.h"
#include "base/sizes.h"
#include "base/view.h"
#include "program/float_blocks.h"
#include "program/loop.h"
#include "program/profile.h"
#include "program/trace.h"
#include "program/workspace.h"
#include "runtime/chores.h"
#include "runtime/pages.h"
#include "runtime/stage.h"
#include "runtime/team.h"
#include "runtime/team_config.h"

namespace intelgemm {

// The memory that a program needs only while it runs. One runs at a time, so several may have the same.
struct Scratch {
  explicit Scratch(const TeamConfig& team) : workspace(team.node_ends) {}

  Workspace workspace;
  FloatBlocks floats;
};

class Program final : public StageSource {
 public:
  Program(const TeamConfig& team, Scratch& scratch) : team_(team), scratch_(scratch) {}

  // Forgets the stages that are not kept, and all that `make`, `memory` and `floats` gave for them.
  void restart(Trace* trace);

  // Forgets everything. What is appended from now until `fix` are the fixed stages, part by part.
  void start_fixing();
  // Sets those stages aside, with the owner's notes about them. A refit must follow.
  void fix(void* notes);
  // Forgets all stages but the fixed ones. Until `keep`, each `start_part` brings back those of its part.
  // Further stages may be appended between them, if they have no weights.
  void start_refitting();
  // The stages so far will outlive a restart.
  void keep();
  // Null if nothing is kept. A restart may have had to drop it.
  void* kept_notes() const { return kept_.notes; }
  void forget_kept();

  // Appends a stage. `weights` is what the stage reads from memory, if it is worth loading ahead.
  void append(const Stage& stage, Lookahead* weights = nullptr);

  // Calls describe(program) once the stages before have ended, so it may read their results. What it
  // appends runs next. It cannot append later in its turn, and its weights are not loaded ahead.
  template <class Describe>
  void append_later(Describe describe) {
    static_assert(std::is_trivially_destructible_v<Describe>);
    INTELGEMM_ASSERT(!is_running_);
    auto call = [](const void* stored, Program& program) {
      (*static_cast<const Describe*>(stored))(program);
    };
    entries_.push_back({.call = call, .describe = &make<Describe>(describe), .part = part_});
  }

  // Makes an object that describes a stage. It is never destroyed, so its lists must take their room from
  // `memory()`.
  template <class T, class... Arguments>
  T& make(Arguments&&... arguments) {
    return *new (memory_->allocate(sizeof(T), alignof(T))) T(std::forward<Arguments>(arguments)...);
  }
  // Room for `count` items. It starts on a line, and is not initialized.
  template <class T>
  T* array(size_t count) {
    return static_cast<T*>(memory_->allocate(size_t(round_up(int64_t(count * sizeof(T)) + 1, kLine)), kLine));
  }
  std::pmr::memory_resource* memory() { return memory_; }
  // Room for values between stages; see FloatBlocks.
  View floats(int rows, int columns) { return scratch_.floats.take(rows, columns); }
  using Mark = FloatBlocks::Mark;
  Mark mark() const { return scratch_.floats.mark(); }
  void rewind(Mark mark) { scratch_.floats.rewind(mark); }

  // The stages appended from now on belong to this part.
  void start_part(size_t part);
  // In this run, each part adds its nanoseconds to its total, unless these are null.
  void time_into(int64_t* totals) { totals_ = totals; }

  // In this run, each stage is timed there, unless it is null. All the stages must have been appended.
  void profile_into(Profile* profile);

  const TeamConfig& team() const { return team_; }
  Workspace& workspace() { return scratch_.workspace; }
  Trace* trace() const { return trace_; }

  const Lookahead* weights() const override { return chain_.first; }
  // What look-ahead goes on to after the last stage.
  void follow_with(const Lookahead* weights) {
    if (chain_.last) {
      chain_.last->next = weights;
    } else {
      chain_.first = weights;
    }
  }
  const Stage* next() override;
  // Takes back from the workers' caches the lines that the next call will write first.
  void reclaim() const;

 private:
  struct Entry {
    Stage stage = {};
    // An entry from append_later has these in the place of a stage.
    void (*call)(const void* describe, Program& program) = nullptr;
    const void* describe = nullptr;
    size_t part = 0;
  };
  // The stages' weights, as a linked list.
  struct Chain {
    const Lookahead* first = nullptr;
    Lookahead* last = nullptr;
  };
  // What a restart goes back to.
  struct Kept {
    void* notes = nullptr;
    size_t entries = 0;
    Chain chain = {};
    Mark floats = {};
    uint64_t generation = 0;  // of the floats
  };
  struct Memory {
    Pages first{kHugePage, /*huge=*/false};
    std::pmr::monotonic_buffer_resource resource{first.data(), first.size()};
  };

  bool is_refitting() const { return memory_ == &fitted_.resource; }
  void add_time_to_part();

  const TeamConfig& team_;
  Scratch& scratch_;
  Trace* trace_ = nullptr;
  Profile* profile_ = nullptr;
  std::vector<Entry> entries_;
  std::vector<Entry> fixed_;
  size_t next_fixed_ = 0;    // that a refit brings back
  std::vector<Stage> late_;  // those of the latest entry from append_later
  size_t next_ = 0;          // of the entries
  size_t next_late_ = 0;
  size_t part_ = 0;
  bool is_running_ = false;
  Chain chain_;
  Kept kept_;
  int64_t* totals_ = nullptr;
  int64_t part_start_ns_ = 0;

  Memory passing_;  // until the next restart
  Memory fitted_;   // until the next refit
  Memory lasting_;  // of the fixed stages
  std::pmr::memory_resource* memory_ = &passing_.resource;
};

// Appends a stage that calls body(seat, index) for each index below `count`, on at most `threads` threads.
template <class Body>
void append_loop(Program& program, const char* name, int count, int threads, const Body& body) {
  const int shares = std::min(count, threads);
  const bool has_long_shares = count >= 16 * shares;
  const Loop<Body>& loop = program.make<Loop<Body>>(name, count, shares, body);
  program.append({.task = &loop,
                  .shares = shares,
                  .chunks = has_long_shares ? 4 : 1,
                  .description = {Lines(&loop, &loop + 1)}});
}

}  // namespace intelgemm
