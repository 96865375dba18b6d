// What a team is given to run. board.h has the terms.
#pragma once

#include <array>
#include <cstdint>

#include "runtime/board.h"
#include "runtime/lines.h"
#include "runtime/lookahead.h"

namespace intelgemm {

struct Stage {
  const Task* task = nullptr;
  int shares = 0;
  int chunks = 0;  // of each share
  // Workers prefetch these together, before they follow any pointer: what the caller has just written to
  // describe the task, and the first of the task's data.
  std::array<Lines, 3> description = {};
  Lines input = {};
  int64_t products = 0;  // about how many multiplications it takes, if they are many
  int64_t bytes = 0;     // of the weights or keys that it reads
  bool waits = false;    // some of its threads wait for others, and load its weights meanwhile
  // The program fills in the rest.
  bool has_weights = false;         // they are the next in the chain
  const Task* rehearsed = nullptr;  // by threads that have run out of work
  bool last = false;                // true only if no stage follows
};

class StageSource {
 public:
  // Null at the end. It is called once the stage before has ended, so it may read that stage's results.
  virtual const Stage* next() = 0;
  // The chain of the stages' weights, which may go on beyond the last stage.
  virtual const Lookahead* weights() const = 0;

 protected:
  ~StageSource() = default;
};

}  // namespace intelgemm
