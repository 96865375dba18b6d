// Beside tokens and logits, a network can take rows from its caller and give rows to it. Python names these
// inputs and outputs, and here they go by their indices. One that a batch does not use costs it no stage.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "decoder/formula.h"
#include "decoder/step.h"

namespace intelgemm {

// Stands for a token whose row came from an input. Nothing could compute that row again.
constexpr int32_t kGivenRow = -1;

// The caller's rows, which go to `place` in the stead of running a step.
struct NetworkInput {
  std::string name = {};
  size_t step = 0;
  Place place = {};
  bool is_required = false;  // the step is a Placeholder
};

// A formula that is evaluated for the caller, just before a step runs.
struct NetworkOutput {
  size_t step = 0;
  Formula formula = {};
};

// An array for each of a network's inputs and outputs, or null. Each has a dense row for every token of a
// batch.
struct Exchange {
  std::vector<const float*> inputs = {};
  std::vector<float*> outputs = {};
};

// A step that does nothing. It is the place of an input that only the caller can give, or of an output.
class Placeholder final : public Step {
 public:
  void append(Program& /*program*/, Pass& /*pass*/) const override {}
};

// These append the stage that copies the pass's rows. It finds its array in `pass.exchange` when it runs.
void append_input(Program& program, const Pass& pass, const NetworkInput& input, size_t index);
void append_output(Program& program, const Pass& pass, const NetworkOutput& output, size_t index);

}  // namespace intelgemm
