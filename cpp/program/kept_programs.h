// The programs that a team keeps for its decoders: a few for each, so that neither another decoder nor
// another number of rows makes one build its stages again.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "program/program.h"

namespace intelgemm {

struct ProgramKey {
  uint64_t owner = 0;           // a number that nobody else uses
  std::vector<int> shape = {};  // what tells the owner's programs apart
};

class KeptPrograms {
 public:
  explicit KeptPrograms(const TeamConfig& team) : team_(team), scratch_(team) {}

  // The program of this key. If there is none, it is a new one, or the owner's least recently used,
  // which then keeps nothing.
  Program& program_for(const ProgramKey& key);
  // Frees an owner's programs. No thread may still be loading their weights ahead.
  void forget(uint64_t owner);

 private:
  struct Entry {
    ProgramKey key = {};
    uint64_t last_use = 0;
    std::unique_ptr<Program> program = {};
  };

  const TeamConfig& team_;
  Scratch scratch_;
  std::vector<Entry> entries_;
  uint64_t uses_ = 0;
};

}  // namespace intelgemm
