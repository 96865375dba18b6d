// A stage that is a plain loop, whose turns cost about the same and depend on no other.
#pragma once

#include "program/program.h"
#include "runtime/float_mode.h"

namespace intelgemm {

// Calls body(seat, index) for each index below `count`, on at most `threads` threads.
template <class Body>
void append_loop(Program& program, const char* name, int count, int threads, const Body& body) {
  struct Loop final : Task {
    Loop(const char* word, int turns, int parts, const Body& each)
        : label(word), count(turns), shares(parts), body(each) {}
    void run(int seat, Claim& claim) const override {
      const DefaultFloatMode mode;
      const int64_t begin = count * claim.share() / shares,
                    length = count * (claim.share() + 1) / shares - begin;
      do {
        const int64_t end = begin + chunk_start(length, claim.chunk() + 1, claim.chunks());
        for (int64_t at = begin + chunk_start(length, claim.chunk(), claim.chunks()); at < end; ++at)
          body(seat, int(at));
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
