#include "program/program.h"

#include "runtime/lines.h"
#include "runtime/waiting.h"

namespace intelgemm {

void Program::restart(Trace* trace) {
  // The kept stages point to the trace and into the floats.
  if (trace != trace_ || kept_.generation != scratch_.floats.generation()) forget_kept();
  if (is_refitting()) forget_kept();  // an allocation failed on the way
  trace_ = trace;
  entries_.resize(kept_.entries);
  late_.clear();
  next_ = 0;
  next_late_ = 0;
  part_ = 0;
  is_running_ = false;
  totals_ = nullptr;
  profile_ = nullptr;
  chain_ = kept_.chain;
  follow_with(nullptr);
  passing_.resource.release();
  memory_ = &passing_.resource;
  if (!kept_.notes) scratch_.floats.free_old_blocks();
  rewind(kept_.floats);
}

void Program::forget_kept() {
  kept_ = {};
  fixed_.clear();
}

void Program::start_fixing() {
  forget_kept();
  restart(trace_);
  lasting_.resource.release();
  memory_ = &lasting_.resource;
}

void Program::fix(void* notes) {
  fixed_ = entries_;
  kept_ = {.notes = notes, .chain = chain_, .floats = mark(), .generation = scratch_.floats.generation()};
}

void Program::start_refitting() {
  entries_.clear();
  next_fixed_ = 0;
  fitted_.resource.release();
  memory_ = &fitted_.resource;
}

void Program::start_part(size_t part) {
  part_ = part;
  if (!is_refitting()) return;
  for (; next_fixed_ < fixed_.size() && fixed_[next_fixed_].part == part; ++next_fixed_)
    entries_.push_back(fixed_[next_fixed_]);
}

void Program::keep() {
  INTELGEMM_ASSERT(next_fixed_ == fixed_.size() && chain_.last == kept_.chain.last);
  for (size_t index = 1; index < entries_.size(); ++index)
    entries_[index - 1].stage.rehearsed = entries_[index].stage.task;
  kept_.entries = entries_.size();
  memory_ = &passing_.resource;
}

void Program::append(const Stage& stage, Lookahead* weights) {
  INTELGEMM_ASSERT(stage.task && stage.shares >= 1 && stage.chunks >= 1);
  if (is_running_) return late_.push_back(stage);
  entries_.push_back({.stage = stage, .part = part_});
  if (!weights) return;
  entries_.back().stage.has_weights = true;
  follow_with(weights);
  chain_.last = weights;
}

void Program::profile_into(Profile* profile) {
  constexpr size_t kMostLateStages = 4;  // that one entry can become
  profile_ = profile;
  if (profile) profile->start(team_.node_ends.back(), entries_.size() * kMostLateStages);
}

// Charges the time since the last call to the part that ran.
void Program::add_time_to_part() {
  const int64_t now = now_ns();
  if (is_running_) totals_[part_] += now - part_start_ns_;
  part_start_ns_ = now;
}

const Stage* Program::next() {
  if (profile_) profile_->end_stage();
  while (true) {
    if (totals_) add_time_to_part();
    is_running_ = true;
    Stage* stage;
    if (next_late_ < late_.size()) {
      stage = &late_[next_late_++];
    } else if (next_ == entries_.size()) {
      return nullptr;
    } else {
      Entry& entry = entries_[next_++];
      Lines(&entry + 1, &entry + 3).fetch();
      part_ = entry.part;
      stage = &entry.stage;
      if (entry.call) {
        late_.clear();
        next_late_ = 0;
        entry.call(entry.describe, *this);
        continue;
      }
    }
    stage->last = next_ == entries_.size() && next_late_ == late_.size();
    return profile_ ? profile_->begin_stage(*stage, part_) : stage;
  }
}

void Program::reclaim() const {
  constexpr size_t kFirstStages = 4;
  for (size_t index = 0; index < entries_.size() && index < kFirstStages; ++index) {
    if (entries_[index].stage.shares <= 1) continue;
    for (Lines lines : entries_[index].stage.description) lines.fetch_to_write();
  }
}

}  // namespace intelgemm
