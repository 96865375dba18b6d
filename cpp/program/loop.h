// A stage that is a plain loop, whose turns cost about the same and depend on no other.
#pragma once

#include <cstdint>

#include "runtime/board.h"
#include "runtime/float_mode.h"
#include "runtime/lines.h"

namespace intelgemm {

template <class Body>
class Loop final : public Task {
 public:
  Loop(const char* name, int count, int shares, const Body& body)
      : name_(name), count_(count), shares_(shares), body_(body) {}

  void run(int seat, Claim& claim) const override {
    const DefaultFloatMode mode;
    const int64_t share_first = count_ * claim.share() / shares_;
    const int64_t share_end = count_ * (claim.share() + 1) / shares_;
    do {
      const ChunkRange chunk = chunk_range(share_first, share_end, claim);
      for (int index = int(chunk.first); index < chunk.end; ++index) body_(seat, index);
    } while (claim.next());
  }
  void rehearse(int) const override { Lines(this, this + 1).fetch(); }
  const char* name() const override { return name_; }

 private:
  const char* name_;
  int64_t count_;
  int shares_;
  Body body_;
};

}  // namespace intelgemm
