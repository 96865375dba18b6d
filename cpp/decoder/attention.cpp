#include "decoder/attention.h"

#include "decoder/jobs.h"

namespace intelgemm {
namespace {

using Storing = AttentionJobs::Storing;

constexpr float kLog2E = 1.44269504f;

size_t step_with_keys(const Pass& pass, const AttentionSettings& settings) {
  if (!settings.lender) return pass.step;
  return size_t(std::find(pass.steps.begin(), pass.steps.end(), settings.lender) - pass.steps.begin());
}

class alignas(kLinePair) AttentionTask final : public Task {
 public:
  AttentionTask(Program& program, const Pass& pass, const AttentionSettings& settings,
                const KeyFormat& format, const AttentionJobs& jobs)
      : settings_(settings),
        jobs_(jobs),
        kernels_(*pass.knobs.kernels),
        workspace_(program.workspace()),
        buffers_(pass.buffers),
        step_(step_with_keys(pass, settings)),
        storing_(settings.lender ? Storing::by_lender : jobs.storing),
        format_(format),
        shape_(jobs.shape),
        readers_(jobs.readers),
        tallest_(jobs.tallest),
        value_size_(format.padded_value()),
        state_size_(value_size_ + kStateExtra) {
    program.workspace().reserve_own(kFloatBytes * (2 * tallest_ * state_size_ + head_floats()) +
                                    format.repacked_bytes() + gathered_bytes() +
                                    format.queries_bytes(kernels_, tallest_));
    program.workspace().reserve_shared(kFloatBytes * jobs.states * state_size_);
    program.workspace().chores.reserve((jobs.batches.back().stored + 1) * int64_t(sizeof(Chores)));
    if (format.repacked_bytes() > 0 && !jobs.shared_blocks.empty())
      repacked_ = program.floats(int(jobs.shared_blocks.size()), int(format.repacked_bytes() / 4)).data;
  }

  void run(int seat, Claim& claim) const override {
    const DefaultFloatMode mode;
    settings_.queries.prefetch();
    const Scratch own = scratch(seat);
    int prepared = -1, positions[kMaxBatchQueries];
    Attend work;
    format_.start(kernels_, work, tallest_, own.queries);
    work.positions = positions;
    work.window = shape_.window;
    ThreadState saved;
    kernels_.enter(tallest_, saved);
    do {
      const auto [first, end] = jobs_.jobs_in(claim.share(), claim.chunk(), claim.chunks());
      for (const Job* job = first; job != end; ++job) {
        const QueryBatch& batch = jobs_.batches[job->batch];
        if (prepared < 0) prefetch_block(block_of(*job, job->first_block));
        if (batch.first == 0) share_storing(batch, job->end_block, own, claim);
        if (std::exchange(prepared, job->batch) != job->batch) prepare_queries(batch, own, work, positions);
        share_storing(batch, job->end_block, own, claim);
        run_job(*job, batch, own, work);
      }
    } while (claim.next());
    kernels_.leave(saved);
  }

  void rehearse(int seat) const override {
    const int seats = jobs_.seats();
    if (!owns_a_share(seat, seats, jobs_.shares)) return;
    const auto [first, end] = jobs_.jobs_in(first_share_from(seat, seats, jobs_.shares), 0, 1);
    if (first == end) return;
    Lines(this, this + 1).fetch();
    Lines(&workspace_, &workspace_ + 1).fetch();
    for (const auto* each : {&settings_.queries, &settings_.keys, &settings_.values})
      each->rehearse(buffers_);
    const uint8_t* const block = block_of(*first, first->first_block);
    if (jobs_.batches[first->batch].first == 0) prefetch_range(block, shape_.block_bytes);
  }
  const char* name() const override { return "attend"; }

  // Adds one row's key and value of one head to the state. `row` counts within the sequence.
  void store(int seat, const Sequence& sequence, int head, int row) const {
    store(scratch(seat), sequence, head, row);
  }

  bool repacks_first() const { return repacked_ != nullptr; }
  void repack(int index) const {
    const auto [batch, block] = jobs_.shared_blocks[index];
    format_.repack(kernels_, keys_of(jobs_.batches[batch].sequence).block(0, block),
                   repacked_ + index * format_.repacked_bytes());
  }

  void merge(int seat, int index) const {
    const auto [number, query] = jobs_.merges[index];
    const QueryBatch& batch = jobs_.batches[number];
    for (int section = batch.first_section(); section < batch.end_section(); ++section)
      prefetch_range(split_states(batch, section) + query * state_size_, state_size_ * kFloatBytes);
    const Scratch own = scratch(seat);
    float* const total = own.totals;
    kernels_.attention.clear(total, 1, value_size_);
    for (int section = batch.first_section(); section < batch.end_section(); ++section)
      kernels_.attention.merge(split_states(batch, section) + query * state_size_, 1, value_size_, total);
    conclude(batch, query, total, own);
  }

 private:
  // A seat's own memory.
  struct Scratch {
    float *states, *totals, *head;
    uint8_t *repacked, *gathered, *queries;
  };

  int64_t head_floats() const { return round_up(format_.key_size() + format_.value_size(), kLineFloats); }
  int64_t gathered_bytes() const { return jobs_.selects() ? shape_.block_bytes : 0; }
  Scratch scratch(int seat) const {
    float* const states = reinterpret_cast<float*>(workspace_.own(seat));
    float* const head = states + 2 * tallest_ * state_size_;
    auto* const repacked = reinterpret_cast<uint8_t*>(head + head_floats());
    uint8_t* const gathered = repacked + format_.repacked_bytes();
    return {states, states + tallest_ * state_size_, head, repacked, gathered, gathered + gathered_bytes()};
  }

  float* split_states(const QueryBatch& batch, int section) const {
    const int64_t first = batch.first_state + (section - batch.first_section()) * batch.count;
    return reinterpret_cast<float*>(workspace_.shared()) + first * state_size_;
  }

  const State& keys_of(const Sequence& sequence) const { return sequence.state_of(step_); }

  const uint8_t* block_of(const Job& job, int index) const {
    const QueryBatch& batch = jobs_.batches[job.batch];
    return keys_of(batch.sequence).block(batch.head, index);
  }

  // The start of each of the streams in which the kernel would have prefetched it.
  void prefetch_block(const uint8_t* block) const {
    const int64_t length = shape_.block_bytes / 4;
    for (int quarter = 0; quarter < 4; ++quarter) Lines(block + quarter * length, length).fetch();
  }

  void prepare_queries(const QueryBatch& batch, const Scratch& own, Attend& work, int* positions) const {
    work.count = batch.count;
    for (int query = batch.first; query < batch.first + std::min(batch.count, kMaxDecodeRows); ++query) {
      settings_.queries.prefetch_values(buffers_, batch.sequence.first_row + query / readers_,
                                        batch.head * readers_ + query % readers_);
    }
    for (int i = 0; i < batch.count; ++i) {
      const int query = batch.first + i, row = query / readers_;
      positions[i] = jobs_.last_seen(batch.sequence, row);
      settings_.queries.evaluate(kernels_, buffers_, batch.sequence.first_row + row,
                                 batch.head * readers_ + query % readers_, own.head);
      format_.set_query(kernels_, work, i, own.head, settings_.scale * kLog2E);
    }
  }

  void store(const Scratch& own, const Sequence& sequence, int head, int index) const {
    const int row = sequence.first_row + index, position = sequence.position + index;
    settings_.keys.prefetch();
    settings_.values.prefetch();
    settings_.keys.prefetch_values(buffers_, row, head);
    settings_.values.prefetch_values(buffers_, row, head);
    settings_.keys.evaluate(kernels_, buffers_, row, head, own.head);
    settings_.values.evaluate(kernels_, buffers_, row, head, own.head + format_.key_size());
    format_.store(kernels_, own.head, keys_of(sequence).block(head, position / kBlockKeys),
                  position % kBlockKeys);
  }

  // The first batch comes here before it prepares its queries, so the others seldom wait.
  void share_storing(const QueryBatch& batch, int end_block, const Scratch& own, Claim& claim) const {
    if (storing_ != Storing::as_chores || end_block * kBlockKeys <= batch.sequence.position) return;
    workspace_.chores.of<Chores>(0)[batch.stored].complete(
        claim, batch.sequence.rows, true, [&](int row) { store(own, batch.sequence, batch.head, row); });
  }

  const uint8_t* repacked(const QueryBatch& batch, int index, const uint8_t* block, Scratch own) const {
    if (repacked_ && batch.first_shared >= 0)
      return repacked_ + (batch.first_shared + index) * format_.repacked_bytes();
    format_.repack(kernels_, block, own.repacked);
    return own.repacked;
  }

  // A block of the keys that the batch's row has selected, which are numbered from 0 in their order.
  const uint8_t* gather(const QueryBatch& batch, int index, const Scratch& own) const {
    const int row = batch.first / readers_, first = index * kBlockKeys;
    const auto* const positions =
        reinterpret_cast<const int32_t*>(settings_.selection.in(buffers_).at(batch.sequence.first_row + row));
    const State& keys = keys_of(batch.sequence);
    for (int key = first; key <= std::min(jobs_.last_seen(batch.sequence, row), first + kBlockKeys - 1);
         ++key)
      format_.copy_latent(keys.block(0, positions[key] / kBlockKeys), positions[key] % kBlockKeys,
                          own.gathered, key - first);
    return own.gathered;
  }

  void run_job(const Job& job, const QueryBatch& batch, const Scratch& own, Attend& work) const {
    const AttentionKernels& kernels = kernels_.attention;
    const Sequence& sequence = batch.sequence;
    const bool is_split = batch.first_state >= 0, is_last = &job == &jobs_.jobs.back();
    if (!is_split) kernels.clear(own.totals, batch.count, value_size_);
    for (int index = job.first_block; index < job.end_block;) {
      const int section = section_of(index), end = std::min(job.end_block, first_block_of(section + 1));
      work.states = is_split ? split_states(batch, section) : own.states;
      kernels.clear(work.states, batch.count, value_size_);
      for (; index < end; ++index) {
        work.first_key = index * kBlockKeys;
        const int first_row = work.first_key - sequence.position;
        const int end_row = std::min(sequence.rows, first_row + kBlockKeys);
        for (int row = std::max(first_row, 0); storing_ == Storing::in_job && row < end_row; ++row)
          store(own, sequence, batch.head, row);
        const uint8_t* const block = jobs_.selects() ? gather(batch, index, own) : block_of(job, index);
        const uint8_t* const next = index + 1 < job.end_block ? block_of(job, index + 1)
                                    : is_last                 ? block
                                                              : block_of((&job)[1], (&job)[1].first_block);
        work.ahead = jobs_.selects() ? 0 : int64_t(uintptr_t(next) - uintptr_t(block));
        format_.attend(kernels_, work, block, repacked(batch, index, block, own));
      }
      if (!is_split) kernels.merge(work.states, batch.count, value_size_, own.totals);
    }
    for (int i = 0; !is_split && i < batch.count; ++i) conclude(batch, i, own.totals + i * state_size_, own);
  }

  void conclude(const QueryBatch& batch, int index, float* total, const Scratch& own) const {
    const int query = batch.first + index, head = batch.head * readers_ + query % readers_;
    if (!settings_.sinks.empty()) {  // the state of one key whose value is zero
      kernels_.attention.clear(own.states, 1, value_size_);
      own.states[value_size_] = 1;
      own.states[value_size_ + kLineFloats] = settings_.sinks[head] * kLog2E;
      kernels_.attention.merge(own.states, 1, value_size_, total);
    }
    const View out = settings_.out.in(buffers_, head);
    kernels_.attention.conclude(total, value_size_, format_.value_size(),
                                out.floats(batch.sequence.first_row + query / readers_));
  }

  const AttentionSettings& settings_;
  const AttentionJobs& jobs_;
  const Kernels& kernels_;
  const Workspace& workspace_;
  const View* const buffers_;
  const size_t step_;
  const Storing storing_;
  uint8_t* repacked_ = nullptr;  // the values of all the shared blocks
  const KeyFormat format_;
  const KeysShape shape_;
  const int readers_, tallest_;
  const int value_size_;  // padded
  const int state_size_;
};

const AttentionJobs& jobs_for(Program& program, Pass& pass, KeysShape shape, int readers, int selected) {
  for (const AttentionJobs* jobs : pass.known_jobs)
    if (jobs->shape == shape && jobs->readers == readers && jobs->selected == selected) return *jobs;
  return *pass.known_jobs.emplace_back(&program.make<AttentionJobs>(program, pass, shape, readers, selected));
}

}  // namespace

Attention::Attention(AttentionSettings settings)
    : settings_(std::move(settings)),
      format_(settings_.lender ? settings_.lender->format_
                               : KeyFormat(settings_.keys.size(), settings_.out.size,
                                           settings_.values.pieces.empty(), settings_.planes)),
      shape_(settings_.lender
                 ? settings_.lender->shape_
                 : KeysShape{settings_.keys.pieces.at(0).heads, settings_.window, format_.block_bytes()}) {}

void Attention::append(Program& program, Pass& pass) const {
  // A short sequence selects all its keys. They need no gathering, which would give the same bits.
  const int most = settings_.selection.size ? settings_.selection.size : kMaxPositions;
  const bool selects = pass.longest() > most;
  if (!selects) pass.most_positions = std::min(pass.most_positions, most);
  const AttentionJobs& jobs =
      jobs_for(program, pass, shape_, settings_.out.heads / shape_.heads, selects ? most : kMaxPositions);
  const AttentionTask& task = program.make<AttentionTask>(program, pass, settings_, format_, jobs);
  if (jobs.storing == Storing::in_stage && !settings_.lender) {
    const int rows = pass.rows(), count = rows * shape_.heads;
    append_loop(program, "store", count, pass.knobs.threads_for(format_.stored_bytes(count)),
                [&task, &pass, rows](int seat, int index) {
                  const Sequence& sequence = pass.sequence_of(index % rows);
                  task.store(seat, sequence, index / rows, index % rows - sequence.first_row);
                });
  }
  if (task.repacks_first()) {
    const int count = int(jobs.shared_blocks.size());
    append_loop(program, "repack", count, pass.knobs.threads_for(count * format_.repacked_bytes()),
                [&task](int, int index) { task.repack(index); });
  }
  Stage stage{&task, jobs.shares, jobs.chunks};
  stage.description = {Lines(&task, &task + 1), Lines(&settings_, &settings_ + 1), Lines(&jobs, &jobs + 1)};
  stage.input = Lines(pass.buffers, pass.buffer_count * int64_t(sizeof(View)));
  stage.bytes = jobs.bytes;
  program.append(stage);
  if (jobs.merges.empty()) return;
  const int64_t bytes = int64_t(jobs.states) * (format_.padded_value() + kStateExtra) * kFloatBytes;
  append_loop(program, "merge", int(jobs.merges.size()), pass.knobs.threads_for(bytes),
              [&task](int seat, int index) { task.merge(seat, index); });
}

}  // namespace intelgemm
