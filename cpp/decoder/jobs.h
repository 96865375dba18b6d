// Cuts attention into jobs for the team. This is pure arithmetic on ranges and costs.
//
// A key head's *readers* are the query heads that share it. The queries of one sequence and key head are
// numbered row by row, and cut into *batches*, which read each key once. A *job* is a batch against all its
// keys, or against one section of them if the batch is *split*. A split batch leaves a state for each
// section, and a further stage merges those. Jobs are laid end to end by cost, node by node.
#pragma once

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

constexpr int kLowestBatch = 4;

// In bytes. Up to about this many queries, reading a block takes longer than the arithmetic on it.
inline int64_t cost_of(const KeysShape& shape, int queries, int blocks) {
  constexpr int kRidgeQueries = 6;
  return shape.block_bytes * blocks * std::max(queries, kRidgeQueries) / kRidgeQueries;
}

class AttentionJobs {
 public:
  AttentionJobs(Program& program, const Pass& pass, const KeysShape& keys_shape, int key_readers,
                int most_keys)
      : shape(keys_shape),
        readers(key_readers),
        selected(most_keys),
        batches(program.memory()),
        jobs(program.memory()),
        shared_blocks(program.memory()),
        merges(program.memory()),
        node_ends_(program.team().node_ends) {
    int64_t total = 0;
    // With one key head for many queries, as in latent attention, batches are so low that none has more than
    // an even share of work in its longest section.
    int64_t blocks = 0, longest = 1;
    for (const Sequence& sequence : pass.sequences) {
      const int last = last_seen(sequence, sequence.rows - 1) / kBlockKeys, section = section_of(last);
      blocks += last + 1;
      longest =
          std::max<int64_t>(longest, first_block_of(section) - first_block_of(std::max(section - 1, 0)));
    }
    const int64_t height =
        std::clamp<int64_t>(readers * blocks / longest / pass.knobs.threads, kLowestBatch, kMaxBatchQueries);
    for (const Sequence& sequence : pass.sequences) {
      const int64_t queries = int64_t(sequence.rows) * readers;
      // Each row selects keys of its own, so its batches are its own too.
      const int64_t most = shape.heads == 1 && sequence.rows == 1 ? height : kUsualBatchQueries;
      const int64_t parts =
          selects() ? sequence.rows * ceil_div(readers, sequence.rows == 1 ? most : kMaxBatchQueries)
                    : ceil_div(queries, most);
      const auto [first_seen, end_seen] = blocks_seen(sequence, 0, int(queries));
      bytes += (end_seen - first_seen) * shape.heads * shape.block_bytes;
      const bool shares_blocks =
          parts > 1 && sequence.rows > 1 && shape.heads == 1 && shape.window >= kMaxPositions && !selects();
      const bool needs_stage = shares_blocks || sequence.rows > kMaxDecodeRows;
      if (parts > 1) storing = std::max(storing, needs_stage ? Storing::in_stage : Storing::as_chores);
      if (selects()) storing = Storing::in_stage;
      const int first_shared = shares_blocks ? int(shared_blocks.size()) : -1;
      for (int block = 0; shares_blocks && block * kBlockKeys < sequence.position + sequence.rows; ++block)
        shared_blocks.emplace_back(batches.size(), block);
      for (int head = 0; head < shape.heads; ++head) {
        for (int64_t part = 0; part < parts; ++part) {
          const int first = int(queries * part / parts), end = int(queries * (part + 1) / parts);
          const auto [first_block, end_block] = blocks_seen(sequence, first, end);
          batches.push_back({sequence, head, int(&sequence - pass.sequences.data()) * shape.heads + head,
                             first, end - first, first_block, end_block, -1, first_shared});
          tallest = std::max(tallest, end - first);
          total += cost_of(shape, end - first, end_block - first_block);
        }
      }
    }
    shares = pass.knobs.threads_for(total);

    const int nodes = int(node_ends_.size());
    int64_t start = 0;
    for (QueryBatch& batch : batches) {
      auto add_job = [&](int first_block, int end_block) {
        jobs.push_back({0, cost_of(shape, batch.count, end_block - first_block),
                        shape.node_of(batch.head, section_of(end_block - 1), nodes),
                        int(&batch - batches.data()), first_block, end_block});
      };
      // A prompt has batches enough, and its states would take much memory.
      const bool may_split = shares > 1 && batch.sequence.rows <= kMaxDecodeRows &&
                             batch.end_section() - batch.first_section() > 1;
      const int64_t cost = cost_of(shape, batch.count, batch.end_block - batch.first_block);
      // On one node it is known where each share ends, and only there do fine jobs help to balance.
      const bool ends_share = nodes > 1 || (start + cost) * shares / total > start * shares / total;
      const bool is_large = 8 * shares * cost > total;
      start += cost;
      if (!may_split || (!(is_large && ends_share) && shape.keeps_heads_whole(nodes))) {
        add_job(batch.first_block, batch.end_block);
        continue;
      }
      batch.first_state = states;
      for (int section = batch.first_section(); section < batch.end_section(); ++section) {
        add_job(std::max(batch.first_block, first_block_of(section)),
                std::min(batch.end_block, first_block_of(section + 1)));
        states += batch.count;
      }
      for (int query = 0; query < batch.count; ++query) merges.emplace_back(&batch - batches.data(), query);
    }
    if (nodes > 1) std::stable_sort(begin(jobs), end(jobs), [](auto& a, auto& b) { return a.node < b.node; });
    for (size_t i = 1; i < jobs.size(); ++i) jobs[i].start = jobs[i - 1].start + jobs[i - 1].cost;
    // A node's jobs go to its own shares. So the busiest node says how many it takes, as if all had as much.
    int64_t most_work = 0, most_jobs = 0;
    for (int node = 0; node < nodes; ++node) {
      most_work = std::max(most_work, node_start(node + 1) - node_start(node));
      most_jobs = std::max<int64_t>(most_jobs, first_job_of(node + 1) - first_job_of(node));
    }
    shares = int(std::min<int64_t>(pass.knobs.threads_for(most_work * nodes), most_jobs * nodes + nodes - 1));
    // What is left of a share halves with each chunk, down to about one job.
    while (shares > 1 && chunks < 8 && size_t(shares) << chunks <= jobs.size()) ++chunks;
  }

  // The jobs whose middles lie in one chunk of a share.
  std::pair<const Job*, const Job*> jobs_in(int share, int chunk, int of_chunks) const {
    const auto [begin, end] = cost_range(share, shares, node_ends_, [&](int at) { return node_start(at); });
    auto first_from = [&, begin = begin, end = end](int index) {
      const int64_t at = begin + chunk_start(end - begin, index, of_chunks);
      return std::partition_point(jobs.data(), jobs.data() + jobs.size(),
                                  [=](const Job& job) { return job.start + job.cost / 2 < at; });
    };
    return {first_from(chunk), first_from(chunk + 1)};
  }

  int seats() const { return node_ends_.back(); }
  bool selects() const { return selected < kMaxPositions; }
  // The position of the last key that a row sees, or its number among the selected ones.
  int last_seen(const Sequence& sequence, int row) const {
    return std::min(sequence.position + row, selected - 1);
  }
  // Whether the jobs still do, now that the sequences have other positions.
  bool fit_their_sequences() const {
    return std::all_of(batches.begin(), batches.end(), [this](const QueryBatch& batch) {
      return blocks_seen(batch.sequence, batch.first, batch.first + batch.count) ==
             Range(batch.first_block, batch.end_block);
    });
  }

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
  Range blocks_seen(const Sequence& sequence, int first_query, int end_query) const {
    return {shape.first_block_seen(sequence.position + first_query / readers),
            last_seen(sequence, (end_query - 1) / readers) / kBlockKeys + 1};
  }

  const Job* first_job_of(int node) const {
    return std::partition_point(jobs.data(), &jobs.back() + 1, [=](auto& it) { return it.node < node; });
  }

  int64_t node_start(int node) const {
    const Job* const first = first_job_of(node);
    return first > &jobs.back() ? jobs.back().start + jobs.back().cost : first->start;
  }

  const std::vector<int>& node_ends_;
};

}  // namespace intelgemm
