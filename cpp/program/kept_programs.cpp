#include "program/kept_programs.h"

#include <algorithm>

namespace intelgemm {
namespace {

// Enough for a token with any number of guesses, and for as many other numbers of rows.
constexpr int kProgramsOfAnOwner = 32;

}  // namespace

Program& KeptPrograms::program_for(const ProgramKey& key) {
  Entry* oldest = nullptr;
  int count = 0;
  for (Entry& entry : entries_) {
    if (entry.key.owner != key.owner) continue;
    if (entry.key.shape == key.shape) {
      entry.last_use = ++uses_;
      return *entry.program;
    }
    if (!oldest || entry.last_use < oldest->last_use) oldest = &entry;
    ++count;
  }

  if (count < kProgramsOfAnOwner) {
    entries_.push_back(
        {.key = key, .last_use = ++uses_, .program = std::make_unique<Program>(team_, scratch_)});
    return *entries_.back().program;
  }
  // It is not freed, since idle threads may still be following its chain of weights.
  oldest->program->forget_kept();
  oldest->key = key;
  oldest->last_use = ++uses_;
  return *oldest->program;
}

void KeptPrograms::forget(uint64_t owner) {
  auto is_its = [owner](const Entry& entry) { return entry.key.owner == owner; };
  entries_.erase(std::remove_if(entries_.begin(), entries_.end(), is_its), entries_.end());
}

}  // namespace intelgemm
