// A program is the list of stages that one dispatch runs. Ops append stages to it, and it chains their
// weights, so that threads load those while they wait.
//
// A layer's program is built afresh for each call, in memory that is kept between calls. A decoder *keeps*
// most of its stages from token to token.
#pragma once

#include <memory_resource>

#include "base/view.h"
#include "program/trace.h"
#include "program/workspace.h"
#include "runtime/float_mode.h"

namespace intelgemm {

class Program final : public StageSource {
 public:
  explicit Program(const TeamConfig& team) : team_(team), workspace_(team.node_ends) {}

  // Forgets the stages that are not kept, and all that `make`, `memory` and `floats` gave for them.
  void restart(Trace* trace);

  // Forgets everything. What is appended from now until `keep` will outlive a restart.
  void start_keeping();
  // `owner` is a number that nobody else uses, and `notes` is what `kept_for` gives back to that owner.
  void keep(uint64_t owner, void* notes);
  void* kept_for(uint64_t owner) const { return owner == kept_.owner ? kept_.notes : nullptr; }

  // `weights` is what the stage reads from memory, if it is worth loading ahead.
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
    entries_.push_back({{}, call, &make<Describe>(describe), part_});
  }

  // For what describes a stage. It is never destroyed, so its lists must take their room from `memory()`.
  template <class T, class... Arguments>
  T& make(Arguments&&... arguments) {
    return *new (memory_->allocate(sizeof(T), alignof(T))) T(std::forward<Arguments>(arguments)...);
  }
  // It starts on a line, and is not initialized.
  template <class T>
  T* array(size_t count) {
    return static_cast<T*>(memory_->allocate(size_t(round_up(int64_t(count * sizeof(T)) + 1, kLine)), kLine));
  }
  std::pmr::memory_resource* memory() { return memory_; }
  // Room for values between stages. Each row starts on a line, and has room up to the next one.
  View floats(int rows, int columns);
  // Once the stages that use them are appended, the floats given since a mark may be given again.
  struct Mark {
    size_t blocks, used;
  };
  Mark mark() const { return {float_blocks_.size(), last_block_used_}; }
  void rewind(Mark mark) { last_block_used_ = mark.blocks == float_blocks_.size() ? mark.used : 0; }

  // The stages appended from now on belong to this part.
  void start_part(size_t part) { part_ = part; }
  // In this run, each part adds its nanoseconds to its total, unless these are null.
  void time_into(int64_t* totals) { totals_ = totals; }

  // In this run, each stage is timed there, unless it is null. All the stages must have been appended.
  void profile_into(Profile* profile);

  const TeamConfig& team() const { return team_; }
  Workspace& workspace() { return workspace_; }
  Trace* trace() const { return trace_; }

  const Lookahead* weights() const override { return chain_.first; }
  // What look-ahead goes on to after the last stage.
  void follow_with(const Lookahead* weights) { (chain_.last ? chain_.last->next : chain_.first) = weights; }
  const Stage* next() override;
  // Takes back from the workers' caches the lines that the next call will write first.
  void reclaim() const;

 private:
  struct Entry {
    Stage stage;
    void (*call)(const void* describe, Program&);  // set for an entry from append_later
    const void* describe;
    size_t part;
  };
  struct Chain {
    const Lookahead* first = nullptr;
    Lookahead* last = nullptr;
  };
  struct Kept {
    uint64_t owner = 0;
    void* notes = nullptr;
    size_t entries = 0;
    Chain chain;
    Mark floats = {};
  };
  struct Memory {
    Pages first{kHugePage, false};
    std::pmr::monotonic_buffer_resource resource{first.data(), first.size()};
  };

  const TeamConfig& team_;
  Trace* trace_ = nullptr;
  Profile* profile_ = nullptr;
  std::vector<Entry> entries_;
  std::vector<Stage> late_;  // those of the latest entry from append_later
  size_t next_ = 0, next_late_ = 0, part_ = 0;
  bool is_running_ = false;
  Chain chain_;
  Kept kept_;
  int64_t *totals_ = nullptr, part_start_ns_ = 0;

  std::vector<Pages> float_blocks_;
  size_t last_block_used_ = 0;
  Memory passing_, lasting_;
  std::pmr::memory_resource* memory_ = &passing_.resource;
  Workspace workspace_;
};

// A stage that is a plain loop, whose turns cost about the same and depend on no other.
// Calls body(seat, index) for each index below `count`, on at most `threads` threads.
template <class Body>
void append_loop(Program& program, const char* name, int count, int threads, const Body& body) {
  struct Loop final : Task {
    Loop(const char* word, int turns, int parts, const Body& each)
        : label(word), count(turns), shares(parts), body(each) {}
    void run(int seat, Claim& claim) const override {
      const DefaultFloatMode mode;
      const auto begin = count * claim.share() / shares, size = count * (claim.share() + 1) / shares - begin;
      do {
        const int64_t end = begin + chunk_start(size, claim.chunk() + 1, claim.chunks());
        for (int at = begin + chunk_start(size, claim.chunk(), claim.chunks()); at < end; ++at)
          body(seat, at);
      } while (claim.next());
    }
    void rehearse(int) const override { Lines(this, this + 1).fetch(); }
    const char* name() const override { return label; }
    const char* label;
    int64_t count;
    int shares;
    Body body;
  };
  const int shares = std::min(count, threads);
  const Loop& loop = program.make<Loop>(name, count, shares, body);
  program.append({&loop, shares, count >= 16 * shares ? 4 : 1, {Lines(&loop, &loop + 1)}});
}

}  // namespace intelgemm
