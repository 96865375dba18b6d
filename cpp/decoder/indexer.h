// Selects the keys that each row's attention will read. A position's score is a weighted sum, over a few
// small heads, of the positive parts of their products with its one key. The highest scores win, and among
// equal ones the earlier position. Its state is those keys.
#pragma once

#include <cstdint>
#include <optional>

#include "decoder/formula.h"
#include "decoder/key_format.h"
#include "decoder/selection.h"
#include "decoder/state.h"
#include "decoder/step.h"

namespace intelgemm {

constexpr int kMaxIndexHeads = 128;

struct IndexerSettings {
  int planes = 1;
  Formula queries = {};
  Formula key = {};
  Formula weights = {};  // one for each head
  Place out = {};  // gets the positions as int32, in rising order. A row with fewer positions lists them all
};

class Indexer final : public Step {
 public:
  explicit Indexer(IndexerSettings settings);

  void append(Program& program, Pass& pass) const override;
  bool follows_sequences() const override { return true; }
  std::optional<StateShape> state_shape() const override;

 private:
  int heads() const { return settings_.weights.size(); }
  void append_storing(Program& program, const Pass& pass) const;
  void append_selecting(Program& program, Pass& pass) const;
  void rank(const Pass& pass, size_t step, int row, const Selection& selection, int part,
            uint8_t* query_memory) const;

  const IndexerSettings settings_;
  const KeyFormat format_;
};

}  // namespace intelgemm
