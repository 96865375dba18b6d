#include "decoder/attention.h"

#include "decoder/jobs.h"
#include "kernels/latent.h"
#include "program/loop.h"

namespace intelgemm {
namespace {

constexpr float kLog2E = 1.44269504f;
constexpr uint16_t kHalfNan = 0x7E00;

class alignas(kLinePair) AttentionTask final : public Task {
 public:
  AttentionTask(Program& program, const Pass& pass, const AttentionSettings& settings,
                const AttentionJobs& jobs)
      : settings_(settings),
        jobs_(jobs),
        kernels_(*pass.knobs.kernels),
        workspace_(program.workspace()),
        shape_(pass.cache_shape),
        group_(settings.heads / shape_.heads),
        value_size_(shape_.padded_value_size()),
        state_size_(value_size_ + kStateExtra),
        head_room_(int(round_up(std::max(shape_.key_size, value_size_), kLineFloats))),
        queries_(pass.at(settings.queries)),
        keys_(pass.at(settings.keys)),
        values_(pass.at(settings.values)),
        out_(pass.at(settings.out)),
        turns_(pass.turns) {
    program.workspace().reserve_own(
        int64_t(sizeof(float)) *
        (kMaxBatchQueries * (2 * state_size_ + head_room_) + 2 * head_room_ + kBlockKeys * value_size_ / 2));
    program.workspace().reserve_shared(int64_t(sizeof(float)) * jobs.states * state_size_);
  }

  void run(int seat, Claim& claim) const override {
    const DefaultFloatMode mode;
    int prepared = -1, positions[kMaxBatchQueries];
    do {
      const auto [first, end] = jobs_.jobs_in(claim.share(), claim.chunk(), claim.chunks());
      for (const Job* job = first; job != end; ++job) {
        const QueryBatch& batch = jobs_.batches[size_t(job->batch)];
        if (prepared < 0) prefetch_block(block_of(*job, job->first_block));
        if (std::exchange(prepared, job->batch) != job->batch)
          prepare_queries(batch, scratch(seat), positions);
        run_job(*job, batch, scratch(seat), positions);
      }
    } while (claim.next());
  }

  // Adds one row's key and value of one head to the cache. `row` counts within the sequence.
  void store(int seat, const Sequence& sequence, int head, int row) const {
    store(scratch(seat), sequence, head, row);
  }

  void merge(int seat, int index) const {
    const auto [number, query] = jobs_.merges[size_t(index)];
    const QueryBatch& batch = jobs_.batches[size_t(number)];
    for (int section = batch.first_section(); section < batch.end_section(); ++section)
      Lines(split_states(batch, section) + query * state_size_, state_size_ * int64_t(sizeof(float))).fetch();
    float* const total = scratch(seat).totals;
    kernels_.attention.clear(total, 1, value_size_);
    for (int section = batch.first_section(); section < batch.end_section(); ++section)
      kernels_.attention.merge(split_states(batch, section) + query * state_size_, 1, value_size_, total);
    conclude(batch, query, total);
  }

 private:
  // A seat's own memory.
  struct Scratch {
    float *states, *totals, *queries, *head;
    uint16_t *halves, *values;
  };

  Scratch scratch(int seat) const {
    float* const states = reinterpret_cast<float*>(workspace_.own(seat));
    float* const totals = states + kMaxBatchQueries * state_size_;
    float* const queries = totals + kMaxBatchQueries * state_size_;
    float* const head = queries + kMaxBatchQueries * head_room_;
    return {states,
            totals,
            queries,
            head,
            reinterpret_cast<uint16_t*>(head + head_room_),
            reinterpret_cast<uint16_t*>(head + 2 * head_room_)};
  }

  float* split_states(const QueryBatch& batch, int section) const {
    const int64_t first = batch.first_state + (section - batch.first_section()) * batch.count;
    return reinterpret_cast<float*>(workspace_.shared()) + first * state_size_;
  }

  uint16_t* block_of(const Job& job, int index) const {
    const QueryBatch& batch = jobs_.batches[size_t(job.batch)];
    return batch.sequence.cache->block(settings_.layer, batch.head, index);
  }

  // The start of each of the streams in which the kernel would have prefetched it.
  void prefetch_block(const uint16_t* block) const {
    for (int quarter = 0; quarter < 4; ++quarter)
      Lines(block + quarter * shape_.block_halves() / 4, shape_.block_bytes() / 4).fetch();
  }

  // Joins a query or a key from the values that stay and those that turn, and norms and rotates it.
  void take_head(const float* staying, const float* turning, const Norm& norm, int row, float* to) const {
    const int pairs = turns_.columns / 2;
    float* const turned = std::copy_n(staying, shape_.key_size - 2 * pairs, to);
    if (settings_.is_interleaved) {
      for (int i = 0; i < 2 * pairs; ++i) turned[i / 2 + i % 2 * pairs] = turning[i];
    } else {
      std::copy_n(turning, 2 * pairs, turned);
    }
    if (norm.size() > 0) norm.apply(kernels_, to, to);
    kernels_.attention.rotate(turned, turns_.floats(row), pairs);
  }

  void prepare_queries(const QueryBatch& batch, const Scratch& own, int* positions) const {
    for (int i = 0; i < batch.count; ++i) {
      const int query = batch.first + i, row = batch.sequence.first_row + query / group_;
      positions[i] = batch.sequence.position + query / group_;
      const int head = batch.head * group_ + query % group_;
      const float* const turning =
          queries_.floats(row, queries_.columns / settings_.heads * (head + 1) - turns_.columns);
      take_head(shape_.is_latent ? values_.floats(row, head * shape_.value_size) : turning, turning,
                settings_.query_norm, row, own.queries + i * shape_.key_size);
    }
    kernels_.attention.prepare_query(own.queries, int(round_up(batch.count * shape_.key_size, kLineFloats)),
                                     settings_.scale * kLog2E);
  }

  // What float16 cannot hold leaves a NaN in the key, so that it reaches the queries that see it and no
  // others.
  void store(const Scratch& own, const Sequence& sequence, int head, int index) const {
    const int row = sequence.first_row + index, position = sequence.position + index;
    uint16_t* const block = sequence.cache->block(settings_.layer, head, position / kBlockKeys);
    const int slot = position % kBlockKeys;
    std::fill(own.head + shape_.value_size, own.head + head_room_, 0.0f);
    bool fits = true;
    if (!shape_.is_latent) {
      std::copy_n(values_.floats(row, head * shape_.value_size), shape_.value_size, own.head);
      fits = kernels_.attention.to_halves(own.head, value_size_,
                                          block + shape_.key_size * kBlockKeys + slot * value_size_);
    }
    const float* const key = keys_.floats(row, head * shape_.key_size);
    take_head(key, key + shape_.key_size - turns_.columns, settings_.key_norm, row, own.head);
    fits &= kernels_.attention.to_halves(own.head, head_room_, own.halves);
    if (!fits) own.halves[0] = kHalfNan;
    for (int i = 0; i < shape_.key_size; ++i) block[i * kBlockKeys + slot] = own.halves[i];
  }

  void run_job(const Job& job, const QueryBatch& batch, const Scratch& own, const int* positions) const {
    const AttentionKernels& kernels = kernels_.attention;
    const Sequence& sequence = batch.sequence;
    const bool is_split = batch.first_state >= 0, is_last = &job == &jobs_.jobs.back();
    if (!is_split) kernels.clear(own.totals, batch.count, value_size_);
    for (int index = job.first_block; index < job.end_block;) {
      const int section = section_of(index), end = std::min(job.end_block, first_block_of(section + 1));
      float* const states = is_split ? split_states(batch, section) : own.states;
      kernels.clear(states, batch.count, value_size_);
      for (; index < end; ++index) {
        const int first_key = index * kBlockKeys,
                  end_row = std::min(sequence.rows, first_key + kBlockKeys - sequence.position);
        for (int row = std::max(first_key - sequence.position, 0); jobs_.jobs_store && row < end_row; ++row)
          store(own, sequence, batch.head, row);
        const uint16_t* const block = block_of(job, index);
        const uint16_t* const next = index + 1 < job.end_block ? block_of(job, index + 1)
                                     : is_last                 ? block
                                                               : block_of((&job)[1], (&job)[1].first_block);
        if (shape_.is_latent) values_of(block, shape_.value_size, value_size_, own.values);
        kernels.attend({own.queries, positions, batch.count, shape_.key_size, value_size_, first_key,
                        settings_.window, block,
                        shape_.is_latent ? own.values : block + shape_.key_size * kBlockKeys, next,
                        int(shape_.block_bytes()), states});
      }
      if (!is_split) kernels.merge(states, batch.count, value_size_, own.totals);
    }
    for (int i = 0; !is_split && i < batch.count; ++i) conclude(batch, i, own.totals + i * state_size_);
  }

  void conclude(const QueryBatch& batch, int index, const float* total) const {
    const int query = batch.first + index, head = batch.head * group_ + query % group_;
    kernels_.attention.conclude(
        total, value_size_, shape_.value_size,
        out_.floats(batch.sequence.first_row + query / group_, head * shape_.value_size));
  }

  const AttentionSettings& settings_;
  const AttentionJobs& jobs_;
  const Kernels& kernels_;
  const Workspace& workspace_;
  const CacheShape shape_;
  const int group_;
  const int value_size_;  // padded
  const int state_size_;
  const int head_room_;  // for a key or a value
  const View queries_, keys_, values_, out_, turns_;
};

const AttentionJobs& jobs_for(Program& program, Pass& pass, const AttentionSettings& settings) {
  for (const AttentionJobs* jobs : pass.known_jobs) {
    if (jobs->window == settings.window) return *jobs;
  }
  const int group = settings.heads / pass.cache_shape.heads;
  return *pass.known_jobs.emplace_back(&program.make<AttentionJobs>(program, pass, group, settings.window));
}

}  // namespace

void Attention::append(Program& program, Pass& pass) const {
  const AttentionJobs& jobs = jobs_for(program, pass, settings_);
  const AttentionTask& task = program.make<AttentionTask>(program, pass, settings_, jobs);
  const CacheShape& shape = pass.cache_shape;
  if (!jobs.jobs_store) {
    const int rows = pass.turns.rows, count = rows * shape.heads;
    // A key touches a line for each of its values.
    append_loop(program, count, pass.knobs.threads_for(int64_t(count) * shape.key_size * kLine),
                [&task, &sequences = pass.sequences, rows](int seat, int index) {
                  const int row = index % rows;
                  const Sequence& sequence = *std::partition_point(
                      sequences.begin(), sequences.end(),
                      [=](const Sequence& each) { return each.first_row + each.rows <= row; });
                  task.store(seat, sequence, index / rows, row - sequence.first_row);
                });
  }
  program.append({&task,
                  jobs.shares,
                  jobs.chunks,
                  {Lines(&task, &task + 1), Lines(&settings_, &settings_ + 1), Lines(&jobs, &jobs + 1)}});
  if (jobs.merges.empty()) return;
  const int64_t bytes =
      int64_t(jobs.states) * (shape.padded_value_size() + kStateExtra) * int64_t(sizeof(float));
  append_loop(program, int(jobs.merges.size()), pass.knobs.threads_for(bytes),
              [&task](int seat, int index) { task.merge(seat, index); });
}

}  // namespace intelgemm
