// Binds the loop in which a drafter guesses.

#include "decoder/guessing.h"

#include <pybind11/stl.h>

#include <optional>
#include <utility>
#include <vector>

#include "api/arrays.h"
#include "api/parts.h"

namespace intelgemm {
namespace {

using namespace py::literals;

Draft make_draft(Cache* cache, std::vector<int32_t> tokens, Sampler* sampler, int position,
                 std::vector<float> least_chances) {
  if (tokens.empty() || (!sampler && !least_chances.empty()))
    throw py::value_error("a draft needs tokens to run, and a sampler for any guess");
  return {.cache = cache,
          .tokens = std::move(tokens),
          .sampler = sampler,
          .position = position,
          .least_chances = std::move(least_chances)};
}

HiddenStates make_hidden_states(const Floats& rows, size_t input, size_t output) {
  return {.rows = rows.data(), .input = input, .output = output, .width = int(rows.shape(1))};
}

// Returns each draft's tokens and their margins, or None.
py::object run_guess_loop(const Network& network, const std::vector<Draft>& drafts, float slope, float bias,
                          const std::optional<HiddenStates>& hidden, const py::function& require_room) {
  const int64_t missing = network.missing_bytes(first_round_of(drafts));
  if (missing > 0) require_room(missing);
  std::optional<std::vector<std::vector<Guess>>> guesses;
  without_gil(
      [&] { guesses = guess(network, drafts, {.slope = slope, .bias = bias}, hidden, check_signals); });
  if (!guesses) return py::none();

  py::list results;
  for (const std::vector<Guess>& of_a_draft : *guesses) {
    py::list tokens;
    py::list margins;
    for (const Guess& each : of_a_draft) {
      tokens.append(each.token);
      margins.append(each.margin);
    }
    results.append(py::make_tuple(tokens, margins));
  }
  return std::move(results);
}

}  // namespace

void add_guessing(py::module_& m) {
  py::class_<Draft>(m, "Draft")
      .def(py::init(&make_draft), "cache"_a, "tokens"_a, "sampler"_a, "position"_a, "least_chances"_a,
           py::keep_alive<1, 2>(), py::keep_alive<1, 4>());
  py::class_<HiddenStates>(m, "HiddenStates")
      .def(py::init(&make_hidden_states), "rows"_a.noconvert(), "input"_a, "output"_a,
           py::keep_alive<1, 2>());
  m.def("guess", run_guess_loop, "network"_a, "drafts"_a, "slope"_a, "bias"_a, "hidden"_a, "require_room"_a);
}

}  // namespace intelgemm
