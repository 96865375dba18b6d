// attention_schedule.h has the terms, and state.h defines sections. A *softmax* here is what the kernels call
// a query's state: its running sums over the keys that it has seen so far.
#include "decoder/attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/sizes.h"
#include "decoder/attention_schedule.h"
#include "kernels/kernels.h"
#include "program/program.h"
#include "program/workspace.h"
#include "runtime/board.h"
#include "runtime/chores.h"
#include "runtime/float_mode.h"
#include "runtime/lines.h"
#include "runtime/stage.h"
#include "schedule/knobs.h"

namespace intelgemm {
namespace {

constexpr float kLog2E = 1.44269504f;  // the kernels take powers of two

KeyFormat format_of(const AttentionSettings& settings) {
  const bool is_latent = settings.values.pieces.empty();
  return KeyFormat(settings.keys.size(), settings.out.size, is_latent, settings.planes);
}

StateShape shape_of(const AttentionSettings& settings, const KeyFormat& format) {
  return {.heads = settings.keys.heads(), .window = settings.window, .block_bytes = format.block_bytes()};
}

// The number of the step whose state has the keys and values.
size_t kv_step_of(const Pass& pass, const AttentionSettings& settings) {
  if (!settings.kv_source) return pass.step;
  if (settings.foreign_kv_step) return *settings.foreign_kv_step;
  return size_t(std::find(pass.steps.begin(), pass.steps.end(), settings.kv_source) - pass.steps.begin());
}

// The main stage, and what the stages before and after it do for each of their indices.
class alignas(kLinePair) AttentionTask final : public Task {
 public:
  AttentionTask(Program& program, const Pass& pass, const AttentionSettings& settings,
                const KeyFormat& format, const AttentionSchedule& schedule);

  void run(int seat, Claim& claim) const override;
  void rehearse(int seat) const override;
  const char* name() const override { return "attend"; }

  bool stores(Storing way) const { return storing_ == way; }
  // Adds one row's key and value of one head to the state. `row` counts within the sequence.
  void store(int seat, const Sequence& sequence, int kv_head, int row) const {
    store(scratch_of(seat), sequence, kv_head, row);
  }

  bool repacks_shared_blocks() const { return shared_values_ != nullptr; }
  void repack_shared_block(int index) const;

  int64_t partials_bytes() const { return kFloatBytes * schedule_.partials * softmax_floats_; }
  void merge_partials(int seat, const SplitQuery& query) const;

 private:
  // A seat's memory, in this order.
  struct Scratch {
    float* section_softmaxes;  // of a batch, over one section
    float* total_softmaxes;    // of a batch, over the sections so far
    float* head;               // one query, or one key and its value
    uint8_t* repacked;         // one block's latent values
    uint8_t* gathered;         // one block of selected keys
    uint8_t* queries;          // a batch, encoded
  };

  int64_t batch_softmax_floats() const { return int64_t(largest_batch_) * softmax_floats_; }
  int64_t head_floats() const { return round_up(format_.key_size() + format_.value_size(), kLineFloats); }
  int64_t gathered_bytes() const { return schedule_.selects_keys() ? shape_.block_bytes : 0; }
  int64_t scratch_bytes() const;
  Scratch scratch_of(int seat) const;

  // These take a query's index within its batch. The row counts within the sequence.
  int row_of(const QueryBatch& batch, int query) const { return (batch.first_query + query) / heads_per_kv_; }
  int head_of(const QueryBatch& batch, int query) const {
    return batch.kv_head * heads_per_kv_ + (batch.first_query + query) % heads_per_kv_;
  }

  const State& kv_of(const Sequence& sequence) const { return sequence.state_of(kv_step_); }
  const uint8_t* block_of(const WorkItem& item, int block_index) const {
    const QueryBatch& batch = schedule_.batches[item.batch];
    return kv_of(batch.sequence).block(batch.kv_head, block_index);
  }
  float* partials_of(const QueryBatch& batch, int section) const;

  void store(const Scratch& scratch, const Sequence& sequence, int kv_head, int row) const;
  void store_as_chores(const WorkItem& item, const Scratch& scratch, Claim& claim) const;
  void store_rows_of_block(const QueryBatch& batch, int block_index, const Scratch& scratch) const;

  void prefetch_first_block(const WorkItem& item) const;
  void prepare_queries(const QueryBatch& batch, const Scratch& scratch, Attend& work, int* positions) const;
  void run_item(const WorkItem& item, const Scratch& scratch, Attend& work) const;
  void attend_to_block(const WorkItem& item, int block_index, const Scratch& scratch, Attend& work) const;
  const uint8_t* block_after(const WorkItem& item, int block_index) const;
  const uint8_t* gather_selected(const QueryBatch& batch, int block_index, const Scratch& scratch) const;
  const uint8_t* repacked_values(const QueryBatch& batch, int block_index, const uint8_t* block,
                                 const Scratch& scratch) const;
  void write_result(const QueryBatch& batch, int query, float* softmax, const Scratch& scratch) const;
  void add_sink(float score, float* softmax, const Scratch& scratch) const;

  const AttentionSettings& settings_;
  const AttentionSchedule& schedule_;
  const Kernels& kernels_;
  const Workspace& workspace_;
  const View* const buffers_;
  const size_t kv_step_;
  const std::optional<Storing> storing_;  // none if an earlier step has stored the keys
  uint8_t* shared_values_ = nullptr;      // of all the shared blocks, repacked
  // These are copies, which the threads get with the task and without a further cache miss.
  const KeyFormat format_;
  const StateShape shape_;
  const int heads_per_kv_;
  const int largest_batch_;
  const int padded_value_size_;
  const int softmax_floats_;
};

AttentionTask::AttentionTask(Program& program, const Pass& pass, const AttentionSettings& settings,
                             const KeyFormat& format, const AttentionSchedule& schedule)
    : settings_(settings),
      schedule_(schedule),
      kernels_(*pass.knobs.kernels),
      workspace_(program.workspace()),
      buffers_(pass.buffers),
      kv_step_(kv_step_of(pass, settings)),
      storing_(settings.kv_source ? std::nullopt : std::optional(schedule.storing)),
      format_(format),
      shape_(schedule.shape),
      heads_per_kv_(schedule.heads_per_kv),
      largest_batch_(schedule.largest_batch),
      padded_value_size_(format.padded_value_size()),
      softmax_floats_(padded_value_size_ + kStateExtra) {
  const int64_t kv_heads = schedule.batches.back().kv_index + 1;
  program.workspace().reserve_private(scratch_bytes());
  program.workspace().reserve_shared(partials_bytes());
  program.workspace().chores.reserve(kv_heads * int64_t(sizeof(Chores)));
  if (format.repacked_bytes() > 0 && !schedule.shared_blocks.empty()) {
    const int blocks = int(schedule.shared_blocks.size());
    shared_values_ = program.floats(blocks, int(format.repacked_bytes() / kFloatBytes)).data;
  }
}

void AttentionTask::run(int seat, Claim& claim) const {
  const DefaultFloatMode mode;
  settings_.queries.prefetch();
  const Scratch scratch = scratch_of(seat);
  int positions[kMaxBatchQueries];
  Attend work;
  format_.place_queries(kernels_, work, largest_batch_, scratch.queries);
  work.positions = positions;
  work.window = shape_.window;

  ThreadState saved;
  kernels_.enter(largest_batch_, saved);
  const QueryBatch* prepared = nullptr;
  do {
    const auto [first, end] = schedule_.items_in(claim.share(), claim.chunk(), claim.chunks());
    for (const WorkItem* item = first; item != end; ++item) {
      const QueryBatch& batch = schedule_.batches[item->batch];
      if (!prepared) prefetch_first_block(*item);
      // The first batch stores before it prepares its queries, so the others seldom wait.
      if (batch.first_query == 0) store_as_chores(*item, scratch, claim);
      if (prepared != &batch) prepare_queries(batch, scratch, work, positions);
      prepared = &batch;
      // The other batches help with what is left to store, or wait for it.
      if (batch.first_query != 0) store_as_chores(*item, scratch, claim);
      run_item(*item, scratch, work);
    }
  } while (claim.next());
  kernels_.leave(saved);
}

void AttentionTask::rehearse(int seat) const {
  const int seats = schedule_.seats();
  if (!owns_a_share(seat, seats, schedule_.shares)) return;
  const int share = first_share_from(seat, seats, schedule_.shares);
  const auto [first, end] = schedule_.items_in(share, /*chunk=*/0, /*of_chunks=*/1);
  if (first == end) return;
  Lines(this, this + 1).fetch();
  Lines(&workspace_, &workspace_ + 1).fetch();
  settings_.queries.rehearse(buffers_);
  settings_.keys.rehearse(buffers_);
  settings_.values.rehearse(buffers_);
  const uint8_t* const block = block_of(*first, first->blocks.first);
  if (schedule_.batches[first->batch].first_query == 0) prefetch_range(block, shape_.block_bytes);
}

void AttentionTask::repack_shared_block(int index) const {
  const SharedBlock& shared = schedule_.shared_blocks[index];
  const State& kv = kv_of(schedule_.batches[shared.batch].sequence);
  format_.repack(kernels_, kv.block(0, shared.block), shared_values_ + index * format_.repacked_bytes());
}

void AttentionTask::merge_partials(int seat, const SplitQuery& query) const {
  const QueryBatch& batch = schedule_.batches[query.batch];
  const int first_section = batch.blocks.first_section();
  const int end_section = batch.blocks.end_section();
  auto partial_of = [&](int section) { return partials_of(batch, section) + query.index * softmax_floats_; };
  for (int section = first_section; section < end_section; ++section)
    prefetch_range(partial_of(section), softmax_floats_ * kFloatBytes);

  const Scratch scratch = scratch_of(seat);
  float* const total = scratch.total_softmaxes;
  kernels_.attention.clear(total, 1, padded_value_size_);
  for (int section = first_section; section < end_section; ++section)
    kernels_.attention.merge(partial_of(section), 1, padded_value_size_, total);
  write_result(batch, query.index, total, scratch);
}

int64_t AttentionTask::scratch_bytes() const {
  const int64_t floats = 2 * batch_softmax_floats() + head_floats();
  return floats * kFloatBytes + format_.repacked_bytes() + gathered_bytes() +
         format_.queries_bytes(kernels_, largest_batch_);
}

AttentionTask::Scratch AttentionTask::scratch_of(int seat) const {
  Scratch scratch;
  scratch.section_softmaxes = reinterpret_cast<float*>(workspace_.private_memory(seat));
  scratch.total_softmaxes = scratch.section_softmaxes + batch_softmax_floats();
  scratch.head = scratch.total_softmaxes + batch_softmax_floats();
  scratch.repacked = reinterpret_cast<uint8_t*>(scratch.head + head_floats());
  scratch.gathered = scratch.repacked + format_.repacked_bytes();
  scratch.queries = scratch.gathered + gathered_bytes();
  return scratch;
}

float* AttentionTask::partials_of(const QueryBatch& batch, int section) const {
  const int64_t first = batch.first_partial + (section - batch.blocks.first_section()) * batch.queries;
  return reinterpret_cast<float*>(workspace_.shared()) + first * softmax_floats_;
}

void AttentionTask::store(const Scratch& scratch, const Sequence& sequence, int kv_head, int row) const {
  const int pass_row = sequence.first_row + row;
  settings_.keys.prefetch();
  settings_.values.prefetch();
  settings_.keys.prefetch_values(buffers_, pass_row, kv_head);
  settings_.values.prefetch_values(buffers_, pass_row, kv_head);
  settings_.keys.evaluate(kernels_, buffers_, pass_row, kv_head, scratch.head);
  settings_.values.evaluate(kernels_, buffers_, pass_row, kv_head, scratch.head + format_.key_size());

  const int position = sequence.position + row;
  uint8_t* const block = kv_of(sequence).block(kv_head, position / kBlockKeys);
  format_.store(kernels_, scratch.head, block, position % kBlockKeys);
}

// If storing is a chore, this returns once the new keys that the item reads are there.
void AttentionTask::store_as_chores(const WorkItem& item, const Scratch& scratch, Claim& claim) const {
  if (!stores(Storing::as_chores)) return;
  const QueryBatch& batch = schedule_.batches[item.batch];
  const bool reads_new_keys = item.blocks.end * kBlockKeys > batch.sequence.position;
  if (!reads_new_keys) return;
  Chores& chores = workspace_.chores.of<Chores>(0)[batch.kv_index];
  chores.complete(claim, batch.sequence.rows, /*is_eager=*/true,
                  [&](int row) { store(scratch, batch.sequence, batch.kv_head, row); });
}

void AttentionTask::store_rows_of_block(const QueryBatch& batch, int block_index,
                                        const Scratch& scratch) const {
  const Sequence& sequence = batch.sequence;
  const int first_row = std::max(block_index * kBlockKeys - sequence.position, 0);
  const int end_row = std::min((block_index + 1) * kBlockKeys - sequence.position, sequence.rows);
  for (int row = first_row; row < end_row; ++row) store(scratch, sequence, batch.kv_head, row);
}

// The kernel prefetches each later block in four streams. This asks for the start of each.
void AttentionTask::prefetch_first_block(const WorkItem& item) const {
  constexpr int kStreams = 4;
  const uint8_t* const block = block_of(item, item.blocks.first);
  const int64_t length = shape_.block_bytes / kStreams;
  for (int stream = 0; stream < kStreams; ++stream) Lines(block + stream * length, length).fetch();
}

void AttentionTask::prepare_queries(const QueryBatch& batch, const Scratch& scratch, Attend& work,
                                    int* positions) const {
  const Sequence& sequence = batch.sequence;
  work.count = batch.queries;
  for (int query = 0; query < std::min(batch.queries, kMaxDecodeRows); ++query)
    settings_.queries.prefetch_values(buffers_, sequence.first_row + row_of(batch, query),
                                      head_of(batch, query));
  for (int query = 0; query < batch.queries; ++query) {
    const int row = row_of(batch, query);
    const int head = head_of(batch, query);
    positions[query] = schedule_.last_seen(sequence, row);
    settings_.queries.evaluate(kernels_, buffers_, sequence.first_row + row, head, scratch.head);
    format_.set_query(kernels_, work, query, scratch.head, settings_.scale * kLog2E);
  }
}

// The bits are those of summing each section alone and merging them, whether or not the batch is split.
void AttentionTask::run_item(const WorkItem& item, const Scratch& scratch, Attend& work) const {
  const QueryBatch& batch = schedule_.batches[item.batch];
  auto add_section = [&](int section, float* softmaxes) {
    work.states = softmaxes;
    const BlockRange blocks = item.blocks.in_section(section);
    for (int block_index = blocks.first; block_index < blocks.end; ++block_index)
      attend_to_block(item, block_index, scratch, work);
  };
  auto sum_section = [&](int section, float* softmaxes) {
    kernels_.attention.clear(softmaxes, batch.queries, padded_value_size_);
    add_section(section, softmaxes);
  };

  if (batch.is_split()) {
    const int section = item.blocks.first_section();
    sum_section(section, partials_of(batch, section));
    return;
  }
  kernels_.attention.clear(scratch.total_softmaxes, batch.queries, padded_value_size_);
  for (int section = item.blocks.first_section(); section < item.blocks.end_section(); ++section) {
    if (item.blocks.in_section(section).size() == 1) {  // adding one block is the same as merging it
      add_section(section, scratch.total_softmaxes);
      continue;
    }
    sum_section(section, scratch.section_softmaxes);
    kernels_.attention.merge(scratch.section_softmaxes, batch.queries, padded_value_size_,
                             scratch.total_softmaxes);
  }
  for (int query = 0; query < batch.queries; ++query)
    write_result(batch, query, scratch.total_softmaxes + query * softmax_floats_, scratch);
}

void AttentionTask::attend_to_block(const WorkItem& item, int block_index, const Scratch& scratch,
                                    Attend& work) const {
  const QueryBatch& batch = schedule_.batches[item.batch];
  if (stores(Storing::in_item)) store_rows_of_block(batch, block_index, scratch);
  const uint8_t* block;
  if (schedule_.selects_keys()) {
    block = gather_selected(batch, block_index, scratch);
    work.ahead = 0;
  } else {
    block = block_of(item, block_index);
    work.ahead = int64_t(uintptr_t(block_after(item, block_index)) - uintptr_t(block));
  }
  work.first_key = block_index * kBlockKeys;
  format_.attend(kernels_, work, block, repacked_values(batch, block_index, block, scratch));
}

// The block that this thread is likely to read next, or the same one if it is the stage's last.
const uint8_t* AttentionTask::block_after(const WorkItem& item, int block_index) const {
  if (block_index + 1 < item.blocks.end) return block_of(item, block_index + 1);
  if (&item == &schedule_.items.back()) return block_of(item, block_index);
  const WorkItem& next = *(&item + 1);
  return block_of(next, next.blocks.first);
}

// Makes a block of the keys that the batch's row has selected, which are numbered from 0 in their order.
const uint8_t* AttentionTask::gather_selected(const QueryBatch& batch, int block_index,
                                              const Scratch& scratch) const {
  const int row = row_of(batch, 0);
  const uint8_t* const selection = settings_.selection.in(buffers_).at(batch.sequence.first_row + row);
  const auto* const positions = reinterpret_cast<const int32_t*>(selection);
  const State& kv = kv_of(batch.sequence);
  const int first = block_index * kBlockKeys;
  const int end = std::min(first + kBlockKeys, schedule_.last_seen(batch.sequence, row) + 1);
  for (int key = first; key < end; ++key) {
    const int position = positions[key];
    format_.copy_latent(kv.block(0, position / kBlockKeys), position % kBlockKeys, scratch.gathered,
                        key - first);
  }
  return scratch.gathered;
}

const uint8_t* AttentionTask::repacked_values(const QueryBatch& batch, int block_index, const uint8_t* block,
                                              const Scratch& scratch) const {
  if (repacks_shared_blocks() && batch.shares_blocks())
    return shared_values_ + (batch.first_shared + block_index) * format_.repacked_bytes();
  format_.repack(kernels_, block, scratch.repacked);
  return scratch.repacked;
}

void AttentionTask::write_result(const QueryBatch& batch, int query, float* softmax,
                                 const Scratch& scratch) const {
  const int head = head_of(batch, query);
  if (!settings_.sinks.empty()) add_sink(settings_.sinks[head], softmax, scratch);
  float* const out = settings_.out.in(buffers_, head).floats(batch.sequence.first_row + row_of(batch, query));
  kernels_.attention.conclude(softmax, padded_value_size_, format_.value_size(), out);
}

// A sink is the softmax of one key whose value is zero.
void AttentionTask::add_sink(float score, float* softmax, const Scratch& scratch) const {
  float* const sink = scratch.section_softmaxes;
  float* const sum_of_weights = sink + padded_value_size_;
  float* const top = sum_of_weights + kLineFloats;
  kernels_.attention.clear(sink, 1, padded_value_size_);
  *top = std::round(score * kLog2E);
  alignas(kLine) float weight[kLineFloats] = {(score * kLog2E - *top) / kLog2E};
  kernels_.exponentials(weight, 1);
  *sum_of_weights = weight[0];
  kernels_.attention.merge(sink, 1, padded_value_size_, softmax);
}

}  // namespace

Attention::Attention(AttentionSettings settings)
    : settings_(std::move(settings)),
      format_(settings_.kv_source ? settings_.kv_source->format_ : format_of(settings_)),
      shape_(settings_.kv_source ? settings_.kv_source->shape_ : shape_of(settings_, format_)) {}

void Attention::append(Program& program, Pass& pass) const {
  const AttentionSchedule& schedule = schedule_for(program, pass);
  const AttentionTask& task = program.make<AttentionTask>(program, pass, settings_, format_, schedule);

  if (task.stores(Storing::in_stage)) {
    const int rows = pass.rows();
    const int count = rows * shape_.heads;
    auto store = [&task, &pass, rows](int seat, int index) {
      const int kv_head = index / rows;
      const int row = index % rows;
      const Sequence& sequence = pass.sequence_of(row);
      task.store(seat, sequence, kv_head, row - sequence.first_row);
    };
    append_loop(program, "store", count, pass.knobs.threads_for(format_.bytes_touched(count)), store);
  }

  if (task.repacks_shared_blocks()) {
    const int count = int(schedule.shared_blocks.size());
    auto repack = [&task](int /*seat*/, int index) { task.repack_shared_block(index); };
    append_loop(program, "repack", count, pass.knobs.threads_for(count * format_.repacked_bytes()), repack);
  }

  Stage stage = {.task = &task, .shares = schedule.shares, .chunks = schedule.chunks};
  stage.description = {Lines(&task, &task + 1), Lines(&settings_, &settings_ + 1),
                       Lines(&schedule, &schedule + 1)};
  stage.input = Lines(pass.buffers, pass.buffer_count * int64_t(sizeof(View)));
  stage.bytes = schedule.bytes;
  program.append(stage);

  if (!schedule.split_queries.empty()) {
    const int count = int(schedule.split_queries.size());
    auto merge = [&task, queries = schedule.split_queries.data()](int seat, int index) {
      task.merge_partials(seat, queries[index]);
    };
    append_loop(program, "merge", count, pass.knobs.threads_for(task.partials_bytes()), merge);
  }
}

std::optional<StateShape> Attention::state_shape() const {
  if (settings_.kv_source) return std::nullopt;
  return shape_;
}

int64_t Attention::scratch_per_position() const { return format_.repacked_bytes() / kBlockKeys; }

// That of an earlier layer of the same shape, or else a new one.
const AttentionSchedule& Attention::schedule_for(Program& program, Pass& pass) const {
  int most_selected = kMaxPositions;
  if (const int listed = settings_.selection.size; listed > 0) {
    if (pass.longest() > listed) {
      most_selected = listed;
    } else {
      // A short sequence selects all its keys. They need no gathering, which would give the same bits.
      pass.expire_after(listed);
    }
  }
  const int heads_per_kv = settings_.out.heads / shape_.heads;
  for (const AttentionSchedule* known : pass.schedules) {
    if (known->shape == shape_ && known->heads_per_kv == heads_per_kv &&
        known->most_selected == most_selected)
      return *known;
  }
  const auto& schedule = program.make<AttentionSchedule>(program, pass, shape_, heads_per_kv, most_selected);
  pass.schedules.push_back(&schedule);
  return schedule;
}

}  // namespace intelgemm
