// Selects the keys that each row's attention will read. A position's score is a weighted sum, over a few
// small heads, of the positive parts of their products with its one key. The highest scores win, and among
// equal ones the earlier position. Its state is those keys.
#pragma once

#include "decoder/formula.h"
#include "decoder/keys.h"

namespace intelgemm {

struct IndexerSettings {
  int planes;
  Formula queries, key, weights;
  Place out;  // gets the positions as int32, in rising order. A row with fewer positions lists them all
};

class Indexer final : public Step {
 public:
  explicit Indexer(IndexerSettings settings)
      : settings_(std::move(settings)), format_(settings_.key.size(), 0, false, settings_.planes) {}
  void append(Program& program, Pass& pass) const override;
  std::unique_ptr<State> new_state(const std::shared_ptr<Executor>& executor) const override {
    return std::make_unique<Keys>(executor, KeysShape{1, kMaxPositions, format_.block_bytes()});
  }

 private:
  // Writes a number for each position in one of `parts` of the row's blocks. The best has the highest.
  void rank(const Pass& pass, size_t step, int row, int part, int parts, uint8_t* scratch,
            uint64_t* ranks) const;
  void select(const Pass& pass, int row, uint64_t* ranks) const;

  const IndexerSettings settings_;
  const KeyFormat format_;
};

}  // namespace intelgemm
