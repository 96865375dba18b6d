#include "decoder/attention.h"

#include "decoder/jobs.h"
#include "program/loop.h"

namespace intelgemm {
namespace {

constexpr float kLog2E = 1.44269504f;

class alignas(kLinePair) AttentionTask final : public Task {
 public:
  AttentionTask(Program& program, const Pass& pass, const AttentionSettings& settings, const HeadSizes& sizes,
                const AttentionJobs& jobs)
      : settings_(settings),
        format_(*settings.format),
        jobs_(jobs),
        kernels_(*pass.knobs.kernels),
        workspace_(program.workspace()),
        buffers_(pass.buffers),
        step_(pass.step),
        sizes_(sizes),
        shape_(jobs.shape),
        readers_(jobs.readers),
        value_size_(sizes.padded_value()),
        state_size_(value_size_ + kStateExtra) {
    const int floats =
        kMaxBatchQueries * (2 * state_size_ + sizes.padded_key()) + sizes.padded_key() + value_size_;
    program.workspace().reserve_own(int64_t(sizeof(float)) * floats + sizes.scratch_bytes());
    program.workspace().reserve_shared(int64_t(sizeof(float)) * jobs.states * state_size_);
  }

  void run(int seat, Claim& claim) const override {
    const DefaultFloatMode mode;
    settings_.queries.prefetch();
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

  // Adds one row's key and value of one head to the state. `row` counts within the sequence.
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
    float *states, *totals, *queries, *key, *value;
    uint8_t* for_format;
  };

  Scratch scratch(int seat) const {
    float* const states = reinterpret_cast<float*>(workspace_.own(seat));
    float* const totals = states + kMaxBatchQueries * state_size_;
    float* const queries = totals + kMaxBatchQueries * state_size_;
    float* const key = queries + kMaxBatchQueries * sizes_.padded_key();
    float* const value = key + sizes_.padded_key();
    return {states, totals, queries, key, value, reinterpret_cast<uint8_t*>(value + value_size_)};
  }

  float* split_states(const QueryBatch& batch, int section) const {
    const int64_t first = batch.first_state + (section - batch.first_section()) * batch.count;
    return reinterpret_cast<float*>(workspace_.shared()) + first * state_size_;
  }

  const Keys& keys_of(const Sequence& sequence) const {
    return static_cast<const Keys&>(sequence.cache->state_of(step_));
  }

  const uint8_t* block_of(const Job& job, int index) const {
    const QueryBatch& batch = jobs_.batches[size_t(job.batch)];
    return keys_of(batch.sequence).block(batch.head, index);
  }

  // The start of each of the streams in which the kernel would have prefetched it.
  void prefetch_block(const uint8_t* block) const {
    const int64_t length = shape_.block_bytes / 4;
    for (int quarter = 0; quarter < 4; ++quarter) Lines(block + quarter * length, length).fetch();
  }

  void prepare_queries(const QueryBatch& batch, const Scratch& own, int* positions) const {
    for (int i = 0; i < batch.count; ++i) {
      const int query = batch.first + i, row = query / readers_;
      positions[i] = batch.sequence.position + row;
      settings_.queries.evaluate(kernels_, buffers_, batch.sequence.first_row + row,
                                 batch.head * readers_ + query % readers_, own.queries + i * sizes_.key);
    }
    kernels_.attention.prepare_query(own.queries, int(round_up(batch.count * sizes_.key, kLineFloats)),
                                     settings_.scale * kLog2E);
  }

  void store(const Scratch& own, const Sequence& sequence, int head, int index) const {
    const int row = sequence.first_row + index, position = sequence.position + index;
    settings_.keys.prefetch();
    settings_.values.prefetch();
    std::fill(own.key + sizes_.key, own.value, 0.0f);
    std::fill(own.value + sizes_.value, own.value + value_size_, 0.0f);
    settings_.keys.evaluate(kernels_, buffers_, row, head, own.key);
    settings_.values.evaluate(kernels_, buffers_, row, head, own.value);
    format_.store(kernels_, sizes_, own.key, own.value, keys_of(sequence).block(head, position / kBlockKeys),
                  position % kBlockKeys, own.for_format);
  }

  void run_job(const Job& job, const QueryBatch& batch, const Scratch& own, const int* positions) const {
    const AttentionKernels& kernels = kernels_.attention;
    const Sequence& sequence = batch.sequence;
    const bool is_split = batch.first_state >= 0, is_last = &job == &jobs_.jobs.back();
    Attend work{};
    work.queries = own.queries;
    work.positions = positions;
    work.count = batch.count;
    work.key_size = sizes_.key;
    work.value_size = value_size_;
    work.window = shape_.window;
    work.next_bytes = int(shape_.block_bytes);
    if (!is_split) kernels.clear(own.totals, batch.count, value_size_);
    for (int index = job.first_block; index < job.end_block;) {
      const int section = section_of(index), end = std::min(job.end_block, first_block_of(section + 1));
      work.states = is_split ? split_states(batch, section) : own.states;
      kernels.clear(work.states, batch.count, value_size_);
      for (; index < end; ++index) {
        work.first_key = index * kBlockKeys;
        const int first_row = work.first_key - sequence.position;
        const int end_row = std::min(sequence.rows, first_row + kBlockKeys);
        for (int row = std::max(first_row, 0); jobs_.jobs_store && row < end_row; ++row)
          store(own, sequence, batch.head, row);
        const uint8_t* const block = block_of(job, index);
        work.next = index + 1 < job.end_block ? block_of(job, index + 1)
                    : is_last                 ? block
                                              : block_of((&job)[1], (&job)[1].first_block);
        format_.attend(kernels_, sizes_, work, block, own.for_format);
      }
      if (!is_split) kernels.merge(work.states, batch.count, value_size_, own.totals);
    }
    for (int i = 0; !is_split && i < batch.count; ++i) conclude(batch, i, own.totals + i * state_size_);
  }

  void conclude(const QueryBatch& batch, int index, const float* total) const {
    const int query = batch.first + index;
    const View out = settings_.out.in(buffers_, batch.head * readers_ + query % readers_);
    kernels_.attention.conclude(total, value_size_, sizes_.value,
                                out.floats(batch.sequence.first_row + query / readers_));
  }

  const AttentionSettings& settings_;
  const KeyFormat& format_;
  const AttentionJobs& jobs_;
  const Kernels& kernels_;
  const Workspace& workspace_;
  const View* const buffers_;
  const size_t step_;
  const HeadSizes sizes_;
  const KeysShape shape_;
  const int readers_;
  const int value_size_;  // padded
  const int state_size_;
};

const AttentionJobs& jobs_for(Program& program, Pass& pass, const KeysShape& shape, int readers) {
  for (const AttentionJobs* jobs : pass.known_jobs) {
    if (jobs->shape == shape && jobs->readers == readers) return *jobs;
  }
  return *pass.known_jobs.emplace_back(&program.make<AttentionJobs>(program, pass, shape, readers));
}

int size_of_a_head(const Formula& formula) {
  int size = 0;
  for (const Place& piece : formula.pieces) size += piece.size;
  return size;
}

}  // namespace

Attention::Attention(AttentionSettings settings)
    : settings_(std::move(settings)),
      sizes_{size_of_a_head(settings_.keys), settings_.out.size},
      shape_{settings_.keys.pieces.at(0).heads, settings_.window, settings_.format->block_bytes(sizes_)} {}

void Attention::append(Program& program, Pass& pass) const {
  const AttentionJobs& jobs = jobs_for(program, pass, shape_, settings_.out.heads / shape_.heads);
  const AttentionTask& task = program.make<AttentionTask>(program, pass, settings_, sizes_, jobs);
  if (!jobs.jobs_store) {
    const int rows = pass.rows(), count = rows * shape_.heads;
    // A key touches a line for each of its values.
    append_loop(program, count, pass.knobs.threads_for(int64_t(count) * sizes_.key * kLine),
                [&task, &pass, rows](int seat, int index) {
                  const Sequence& sequence = pass.sequence_of(index % rows);
                  task.store(seat, sequence, index / rows, index % rows - sequence.first_row);
                });
  }
  program.append({&task,
                  jobs.shares,
                  jobs.chunks,
                  {Lines(&task, &task + 1), Lines(&settings_, &settings_ + 1), Lines(&jobs, &jobs + 1)},
                  Lines(pass.buffers, pass.buffer_count * int64_t(sizeof(View)))});
  if (jobs.merges.empty()) return;
  const int64_t bytes = int64_t(jobs.states) * (sizes_.padded_value() + kStateExtra) * int64_t(sizeof(float));
  append_loop(program, int(jobs.merges.size()), pass.knobs.threads_for(bytes),
              [&task](int seat, int index) { task.merge(seat, index); });
}

}  // namespace intelgemm
