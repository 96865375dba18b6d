#include "decoder/network.h"

#include "program/loop.h"

namespace intelgemm {

bool Network::run(const Request& request, void (*between)()) const {
  for (const Sequence& each : request.sequences) each.cache->reserve(each.position + each.rows);
  const int64_t rows = int64_t(request.tokens.size()), passes = ceil_div(rows, parts_.pass_rows);
  float* logits = request.logits;
  for (int64_t pass = 0; pass < passes; ++pass) {
    if (pass > 0) between();
    const int begin = int(rows * pass / passes), end = int(rows * (pass + 1) / passes);
    std::vector<Sequence> parts;
    std::vector<int32_t> picks;
    for (const Sequence& each : request.sequences) {
      const int after = each.first_row + each.rows;
      const int from = std::max(begin, each.first_row), to = std::min(end, after);
      if (from >= to) continue;
      parts.push_back({each.cache, each.position + from - each.first_row, from - begin, to - from});
      for (int row = request.all_logits ? from : after - 1; row < to; ++row) picks.push_back(row - begin);
    }
    run_pass(parts, request.tokens.data() + begin, picks, logits, request.ns);
    // A NaN anywhere in a token's pass spreads to all its logits.
    for (size_t row = 0; row < picks.size(); ++row, logits += parts_.head->oc(0)) {
      if (logits[0] != logits[0]) return false;
    }
  }
  return true;
}

void Network::run_pass(const std::vector<Sequence>& sequences, const int32_t* tokens,
                       const std::vector<int32_t>& picks, float* logits, int64_t* ns) const {
  Dispatch dispatch(*executor_);
  Program& program = dispatch.program();
  const int rows = sequences.back().first_row + sequences.back().rows;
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

void Network::append_embedding(Program& program, const Pass& pass, const int32_t* tokens) const {
  std::pmr::vector<int>& positions = program.make<std::pmr::vector<int>>(program.memory());
  for (const Sequence& sequence : pass.sequences) {
    for (int row = 0; row < sequence.rows; ++row) positions.push_back(sequence.position + row);
  }
  const View x = pass.buffers[0], turns = pass.turns;
  append_loop(program, x.rows, parts_.knobs.threads_for(x.rows * x.stride),
              [&parts = parts_, tokens, &positions, x, turns](int, int row) {
                parts.knobs.kernels->widen(parts.embedding.at(tokens[row]), parts.embedding.dtype, x.columns,
                                           x.floats(row));
                parts.rotary.turns_at(positions[size_t(row)], turns.floats(row));
              });
}

}  // namespace intelgemm
