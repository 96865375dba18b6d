// A program is the list of stages that one dispatch runs. Ops append stages to it, and it links each stage
// to the weights of the next, so that threads load those while they wait.
//
// It is built afresh for each call, in memory that is kept between calls.
#pragma once

#include <memory_resource>
#include <utility>
#include <vector>

#include "base/view.h"
#include "program/trace.h"
#include "program/workspace.h"
#include "runtime/team.h"

namespace intelgemm {

class Program final : public StageSource {
 public:
  explicit Program(const TeamConfig& team) : team_(team), workspace_(int(team.cpus.size())) {}

  // Forgets the stages, and all that `make`, `memory` and `floats` gave.
  void restart(Trace* trace);

  // `weights` is what the stage reads from memory, if it is worth loading ahead.
  void append(const Stage& stage, const Lookahead* weights = nullptr);

  // Calls describe(program) once the stages before have ended, so it may read their results. What it
  // appends runs next. Meanwhile the threads load `weights`, or else the next ones that are known.
  template <class Describe>
  void append_later(Describe describe, const Lookahead* weights = nullptr) {
    static_assert(std::is_trivially_destructible_v<Describe>);
    auto call = [](const void* stored, Program& program) {
      (*static_cast<const Describe*>(stored))(program);
    };
    insert({{}, weights, call, &make<Describe>(describe), timed_into_, kEnd});
  }

  // For what describes a stage. It is never destroyed, so its lists must take their room from `memory()`.
  template <class T, class... Arguments>
  T& make(Arguments&&... arguments) {
    return *new (memory_.allocate(sizeof(T), alignof(T))) T(std::forward<Arguments>(arguments)...);
  }
  std::pmr::memory_resource* memory() { return &memory_; }
  // Room for values between stages. Each row starts on a line, and has room up to the next one.
  View floats(int rows, int columns);
  // Once the stages that use them are appended, the floats given since a mark may be given again.
  struct Mark {
    size_t blocks, used;
  };
  Mark mark() const { return {float_blocks_.size(), last_block_used_}; }
  void rewind(Mark mark) { last_block_used_ = mark.blocks == float_blocks_.size() ? mark.used : 0; }
  // The stages appended from now on add their nanoseconds to `total`, unless it is null.
  void time_into(int64_t* total) { timed_into_ = total; }
  // The first of `count` numbers, which no program of this team has had before, and none of which is 0.
  uint64_t new_labels(size_t count) { return (labels_ += count) - count + 1; }

  const TeamConfig& team() const { return team_; }
  Workspace& workspace() { return workspace_; }
  Trace* trace() const { return trace_; }

  // The weights of the next stage that has any, if they are known.
  const Lookahead* next_weights() const;
  // What look-ahead goes on to after the last stage.
  void follow_with(const Lookahead* weights) { weights_after_ = weights; }
  const Stage* next() override;
  // Takes back from the workers' caches the lines that the next call will write first.
  void reclaim() const;

 private:
  static constexpr int kEnd = -1;
  struct Entry {
    Stage stage;
    const Lookahead* weights;
    void (*call)(const void* describe, Program&);  // set for an entry from append_later
    const void* describe;
    int64_t* timed_into;
    int next;
  };
  void insert(const Entry& entry);

  const TeamConfig& team_;
  Trace* trace_ = nullptr;
  // A linked list, since late stages go in the middle. Entry 0 only points to the first.
  std::vector<Entry> entries_;
  size_t current_ = 0, insert_after_ = 0;
  const Lookahead* weights_after_ = nullptr;
  uint64_t labels_ = 0;
  int64_t* timed_into_ = nullptr;

  std::vector<Pages> float_blocks_;
  size_t last_block_used_ = 0;
  Pages first_memory_{kHugePage, false};
  std::pmr::monotonic_buffer_resource memory_{first_memory_.data(), first_memory_.size()};
  Workspace workspace_;
};

}  // namespace intelgemm
