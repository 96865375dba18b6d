#include "decoder/exchange.h"

#include <algorithm>

#include "program/program.h"
#include "schedule/knobs.h"

namespace intelgemm {

void append_input(Program& program, const Pass& pass, const NetworkInput& input, size_t index) {
  const View to = pass.at(input.place);
  auto copy = [&pass, to, index](int /*seat*/, int row) {
    const float* const from = pass.exchange->inputs[index] + (pass.first_batch_row + row) * to.columns;
    std::copy_n(from, to.columns, reinterpret_cast<float*>(to.at(row)));
  };
  append_loop(program, "input", to.rows, pass.knobs.threads_for(to.rows * to.stride), copy);
}

void append_output(Program& program, const Pass& pass, const NetworkOutput& output, size_t index) {
  const Formula& formula = output.formula;
  const int heads = formula.heads();
  const int size = formula.size();
  auto evaluate = [&pass, &formula, heads, size, index](int /*seat*/, int item) {
    float* const to = pass.exchange->outputs[index] + (pass.first_batch_row * heads + item) * size;
    formula.evaluate(*pass.knobs.kernels, pass.buffers, item / heads, item % heads, to);
  };
  const int items = pass.rows() * heads;
  append_loop(program, "output", items, pass.knobs.threads_for(items * size * kFloatBytes), evaluate);
}

}  // namespace intelgemm
