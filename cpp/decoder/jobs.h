// Cuts attention into jobs for the team. This is pure arithmetic on ranges and costs.
//
// A key head's *readers* are the query heads that share it. The queries of one sequence and key head are
// numbered row by row, and cut into *batches*, which read each key once. A *job* is a batch against all its
// keys, or against one section of them if the batch is *split*. A split batch leaves a state for each
// section, and a further stage merges those. Jobs are laid end to end by cost, node by node, as a multiply's
// panels are.
#pragma once

#include "decoder/keys.h"
#include "decoder/step.h"

namespace intelgemm {

// One row's readers of a lone key head may be a batch of the first size, so that each block is repacked once.
constexpr int kMaxBatchQueries = 128, kUsualBatchQueries = 64;

struct QueryBatch {
  const Sequence& sequence;
  int head;
  int stored;                  // counts the sequences' key heads
  int first, count;            // of its queries
  int first_block, end_block;  // that any of them sees
  int first_state;             // if it is split, among the states of all such batches; else -1
  int first_shared;            // if its sequence has several rows and batches, among `shared_blocks`; else -1

  int first_section() const { return section_of(first_block); }
  int end_section() const { return section_of(end_block - 1) + 1; }
};

struct Job {
  int64_t start, cost;
  int node, batch;
  int first_block, end_block;
};

class AttentionJobs {
 public:
  AttentionJobs(Program& program, const Pass& pass, const KeysShape& shape, int readers, int selected);

  // The jobs whose middles lie in one chunk of a share.
  std::pair<const Job*, const Job*> jobs_in(int share, int chunk, int chunks) const;

  int seats() const { return node_ends_.back(); }
  bool selects() const { return selected < kMaxPositions; }
  // The position of the last key that a row sees, or its number among the selected ones.
  int last_seen(const Sequence& sequence, int row) const {
    return std::min(sequence.position + row, selected - 1);
  }
  // Whether the jobs still do, now that the sequences have other positions.
  bool fit_their_sequences() const;

  const KeysShape shape;
  const int readers;
  const int selected;  // the most keys that a row selects, or kMaxPositions if it sees them all
  int shares = 1, chunks = 1;
  int64_t bytes = 0;  // of the blocks, each counted once
  int states = 0, tallest = 0;
  // Who stores the new keys. If each sequence has one batch for a key head, the job that reads them can. A
  // few keys that several batches read are chores. A prompt's have a stage of their own.
  enum class Storing : uint8_t { in_job, as_chores, in_stage, by_lender };
  Storing storing = Storing::in_job;
  std::pmr::vector<QueryBatch> batches;
  std::pmr::vector<Job> jobs;
  // With a lone key head, the batch and the index of each block that several batches of a prompt read.
  std::pmr::vector<std::pair<int, int>> shared_blocks;
  std::pmr::vector<std::pair<int, int>> merges;  // the batch and the index in it, of each split query

 private:
  Range blocks_seen(const Sequence& sequence, int first_query, int end_query) const;
  const Job* first_job_of(int node) const;
  int64_t node_start(int node) const;

  const std::vector<int>& node_ends_;
};

}  // namespace intelgemm
