#include "ops/linear.h"

namespace intelgemm {
namespace {

std::vector<int64_t> ocs_of(const std::vector<MatrixPtr>& matrices) {
  std::vector<int64_t> ocs;
  for (const MatrixPtr& matrix : matrices) ocs.push_back(matrix->oc());
  return ocs;
}

}  // namespace

Linear::Linear(std::shared_ptr<Executor> executor, int planes, std::vector<MatrixPtr> matrices,
               PlansPtr plans)
    : Layer(std::move(executor), planes, matrices.at(0)->ic(), ocs_of(matrices)),
      plans_(std::move(plans)),
      matrices_(std::move(matrices)) {
  for (int index = 0; index < outputs(); ++index) {
    for (const Slab& slab : matrices_[size_t(index)]->slabs()) parts_.push_back({slab, index});
  }
  std::stable_sort(parts_.begin(), parts_.end(),
                   [](const Part& a, const Part& b) { return a.slab.group < b.slab.group; });
}

template <class OutputOf>
void Linear::describe(Call& call, const Rows& rows, OutputOf&& output_of) const {
  Phase& phase = call.add_phase(plans_->for_rows(rows.count), planes_);
  phase.take(rows);
  for (const Part& part : parts_) phase.multiply(part.slab, output_of(part.output));
}

void Linear::run(const Batch& batch) {
  in_passes(batch.rows, encoded_bytes(ic()), [&](int64_t first, int rows) {
    Call call(*executor_);
    describe(call, input(batch, first, rows), [&](int index) { return output(batch, index, first); });
    call.run(successor_, {Lines(this, successor_.used_end()), Lines(parts_), batch.caller});
  });
}

void Linear::prefetch() {
  Call call(*executor_);
  describe(call, unread_row(), [](int) { return Output{}; });
  call.prefetch();
}

}  // namespace intelgemm
