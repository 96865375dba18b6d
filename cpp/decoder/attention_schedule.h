// Cuts attention into work for the team. This is pure arithmetic on ranges and costs.
//
// The queries of one sequence and key head are numbered row by row, and cut into *batches*, which read each
// key once. A *work item* is a batch against all its keys, or against one section of them if the batch is
// *split*. A split batch leaves a *partial* softmax for each query and section, and a further stage merges
// those. Items are laid end to end by cost, node by node, and a share is a range of that cost.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory_resource>
#include <vector>

#include "decoder/state.h"
#include "decoder/step.h"

namespace intelgemm {

constexpr int kMaxBatchQueries = 128;

struct BlockRange {
  int first = 0;
  int end = 0;

  int size() const { return end - first; }
  int first_section() const { return section_of(first); }
  int end_section() const { return section_of(end - 1) + 1; }
  // The part of the range that lies in a section.
  BlockRange in_section(int section) const {
    return {.first = std::max(first, first_block_of(section)),
            .end = std::min(end, first_block_of(section + 1))};
  }
};

struct QueryBatch {
  const Sequence& sequence;
  int kv_head = 0;
  int kv_index = 0;  // counts the key heads of all the sequences
  int first_query = 0;
  int queries = 0;
  BlockRange blocks = {};  // that any of its queries sees
  int first_partial = -1;  // if it is split, among those of all the batches
  int first_shared = -1;   // if it shares blocks, among `shared_blocks`

  bool is_split() const { return first_partial >= 0; }
  bool shares_blocks() const { return first_shared >= 0; }
};

struct WorkItem {
  int64_t start = 0;  // the cost of all the items before it
  int64_t cost = 0;
  int node = 0;
  int batch = 0;
  BlockRange blocks = {};
};

// With a lone key head, a block that several batches of a prompt read. It is repacked once for all of them.
struct SharedBlock {
  int batch = 0;  // the first of those
  int block = 0;
};

// A query whose partials must be merged.
struct SplitQuery {
  int batch = 0;
  int index = 0;  // within the batch
};

// Who stores the new keys and values. Each way also serves the cases of those before it.
enum class Storing : uint8_t {
  in_item,    // each sequence has one batch for a key head, so the item that reads them can
  as_chores,  // several batches read a few
  in_stage,   // a prompt's have a stage of their own
};

// It lives in a program's memory, and does not change once it is made.
class AttentionSchedule {
 public:
  struct Items {
    const WorkItem* first = nullptr;
    const WorkItem* end = nullptr;
  };

  AttentionSchedule(Program& program, const Pass& pass, const StateShape& shape, int heads_per_kv,
                    int most_selected);

  // The items whose middles lie in one chunk of a share, which is cut into `of_chunks`.
  Items items_in(int share, int chunk, int of_chunks) const;
  // Whether each batch still sees the same blocks, now that the sequences have other positions.
  bool fits_its_sequences() const;

  int seats() const { return node_ends_.back(); }
  bool selects_keys() const { return most_selected < kMaxPositions; }
  // The position of the last key that a row sees, or its number among the selected ones.
  int last_seen(const Sequence& sequence, int row) const {
    return std::min(sequence.position + row, most_selected - 1);
  }

  const StateShape shape;
  const int heads_per_kv;   // the query heads that share a key head
  const int most_selected;  // the most keys that a row selects, or kMaxPositions if it sees them all
  int shares = 1;
  int chunks = 1;
  int64_t bytes = 0;  // of the blocks, each counted once
  int partials = 0;
  int largest_batch = 0;
  Storing storing = Storing::in_item;
  std::pmr::vector<QueryBatch> batches;
  std::pmr::vector<WorkItem> items;
  std::pmr::vector<SharedBlock> shared_blocks;
  std::pmr::vector<SplitQuery> split_queries;

 private:
  int lone_head_batch_size(const Pass& pass) const;
  int prompt_batch_size(const Pass& pass) const;
  int count_batches(const Sequence& sequence, int lone_head_size, int prompt_size) const;
  void add_sequence(const Sequence& sequence, int number, int batch_count);
  int add_shared_blocks(const Sequence& sequence);
  void add_items(const LightKnobs& knobs);
  bool should_split(const QueryBatch& batch, int64_t start, int64_t total_cost, int threads) const;
  void add_split_items(int batch);
  void add_item(int batch, BlockRange blocks);
  void spread_prompts(const LightKnobs& knobs, int cluster);
  void lay_out_items();
  void choose_shares(const LightKnobs& knobs);

  int nodes() const { return int(node_ends_.size()); }
  BlockRange blocks_seen(const Sequence& sequence, int first_query, int end_query) const;
  int64_t cost_of(const QueryBatch& batch, BlockRange blocks) const;
  size_t items_before(int node) const;
  int64_t cost_before(int node) const;

  const std::vector<int>& node_ends_;
};

}  // namespace intelgemm
