#include "decoder/network.h"

#include "program/loop.h"

namespace intelgemm {

void Network::run(const std::vector<Sequence>& sequences, const std::vector<int32_t>& tokens,
                  const std::vector<int32_t>& picks, float* logits, int64_t* ns) const {
  for (const Sequence& sequence : sequences) sequence.cache->reserve(sequence.position + sequence.rows);
  Dispatch dispatch(*executor_);
  Program& program = dispatch.program();
  const int rows = int(tokens.size());
  Pass pass{parts_.knobs, parts_.cache_shape, sequences};
  for (int width : parts_.buffer_widths) pass.buffers.push_back(program.floats(rows, width));
  pass.turns = program.floats(rows, 2 * int(parts_.rotary.frequencies.size()));

  const Program::Mark mark = program.mark();
  auto next_step = [&] {
    program.rewind(mark);
    program.time_into(ns ? ns++ : nullptr);
  };
  next_step();
  append_embedding(program, pass, tokens);
  for (const StepPtr& step : parts_.steps) {
    next_step();
    step->append(program, pass);
  }
  if (!picks.empty()) {
    next_step();
    const int count = int(picks.size()), vocabulary = parts_.head->oc(0);
    const Output out({reinterpret_cast<uint8_t*>(logits), vocabulary * int64_t(sizeof(float)), count,
                      vocabulary, Dtype::float32});
    parts_.head->append(program, Rows::normed(pass.buffers[0], parts_.head_norm).picked(picks.data(), count),
                        &out, {});
  }
  dispatch.run_repeating();
}

void Network::append_embedding(Program& program, const Pass& pass, const std::vector<int32_t>& tokens) const {
  std::pmr::vector<int>& positions = program.make<std::pmr::vector<int>>(program.memory());
  for (const Sequence& sequence : pass.sequences) {
    for (int row = 0; row < sequence.rows; ++row) positions.push_back(sequence.position + row);
  }
  const View x = pass.buffers[0], turns = pass.turns;
  append_loop(program, x.rows, parts_.knobs.threads_for(x.rows * x.stride),
              [&parts = parts_, &tokens, &positions, x, turns](int, int row) {
                parts.knobs.kernels->widen(parts.embedding.at(tokens[size_t(row)]), parts.embedding.dtype,
                                           x.columns, x.floats(row));
                parts.rotary.turns_at(positions[size_t(row)], turns.floats(row));
              });
}

}  // namespace intelgemm
