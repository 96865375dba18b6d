// Binds the decoder: its formulas and steps, its caches and samplers, and the network itself.

#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "api/arrays.h"
#include "api/knobs.h"
#include "api/parts.h"
#include "decoder/attention.h"
#include "decoder/cache.h"
#include "decoder/delta_rule.h"
#include "decoder/embeddings.h"
#include "decoder/exchange.h"
#include "decoder/experts.h"
#include "decoder/formula.h"
#include "decoder/indexer.h"
#include "decoder/key_format.h"
#include "decoder/multiplies.h"
#include "decoder/network.h"
#include "decoder/sampler.h"
#include "decoder/step.h"
#include "ops/moe.h"
#include "program/executor.h"
#include "program/profile.h"
#include "runtime/cpu.h"

namespace intelgemm {
namespace {

using namespace py::literals;

std::vector<float> as_vector(const Floats& values) { return {values.data(), values.data() + values.size()}; }

template <class T>
T attribute(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

// A gate has the code of its activation in `first`, and a norm has its epsilon in `number`.
Operation make_operation(int kind, int first, float number, std::optional<Place> operand,
                         const Floats& weights) {
  Operation operation = {.kind = Operation::Kind(kind),
                         .number = number,
                         .operand = operand.value_or(Place()),
                         .norm = {.weights = as_vector(weights), .epsilon = number}};
  if (operation.kind == Operation::Kind::gate) {
    operation.activation = Activation(first);
  } else {
    operation.first = first;
  }
  return operation;
}

TokenEmbedding make_token_embedding(const py::array& table, std::optional<Floats> scales, int dtype,
                                    Place output) {
  const ConstView view = {.data = static_cast<const uint8_t*>(table.data()),
                          .stride = table.strides(0),
                          .rows = int(table.shape(0)),
                          .columns = int(table.shape(1)),
                          .dtype = Dtype(dtype)};
  return TokenEmbedding(view, output, scales ? scales->data() : nullptr);
}

// `inputs` is the queries, and then the keys and the values as far as the step has its own.
Attention make_attention(int planes, int window, float scale, std::vector<Formula> inputs, Place out,
                         const Floats& sinks, std::optional<Place> selection,
                         std::shared_ptr<Attention> kv_source, std::optional<size_t> foreign_kv_step) {
  inputs.resize(3);
  return Attention(AttentionSettings{.planes = planes,
                                     .window = window,
                                     .scale = scale,
                                     .queries = inputs[0],
                                     .keys = inputs[1],
                                     .values = inputs[2],
                                     .out = out,
                                     .sinks = as_vector(sinks),
                                     .selection = selection.value_or(Place()),
                                     .kv_source = std::move(kv_source),
                                     .foreign_kv_step = foreign_kv_step});
}

Indexer make_indexer(int planes, const std::array<Formula, 3>& inputs, Place out) {
  return Indexer(IndexerSettings{
      .planes = planes, .queries = inputs[0], .key = inputs[1], .weights = inputs[2], .out = out});
}

DeltaRule make_delta_rule(const std::array<Place, 6>& inputs, Place out, py::handle sizes,
                          const Floats& convolution, const Floats& decay_factors, const Floats& rate_biases,
                          const Floats& norm) {
  return DeltaRule(
      DeltaSettings{.q = inputs[0],
                    .k = inputs[1],
                    .v = inputs[2],
                    .gates = inputs[3],
                    .strengths = inputs[4],
                    .rates = inputs[5],
                    .out = out,
                    .key_size = attribute<int>(sizes, "key_size"),
                    .heads_alternate = attribute<bool>(sizes, "heads_alternate"),
                    .taps = attribute<int>(sizes, "taps"),
                    .convolution = as_vector(convolution),
                    .decay_factors = as_vector(decay_factors),
                    .rate_biases = as_vector(rate_biases),
                    .norm = {.weights = as_vector(norm), .epsilon = attribute<float>(sizes, "epsilon")}});
}

Headwise make_headwise(Rounding rounding, std::vector<MatrixPtr> matrices, KnobTablePtr knobs,
                       const Floats& factors, Place input, Place output) {
  return Headwise(rounding, std::move(matrices), std::move(knobs), as_vector(factors), input, output);
}

Router make_router(OpPtr logits, bool is_sigmoid, std::vector<float> choice_bias, int expert_groups,
                   int kept_groups, int top_k, bool normalizes, std::vector<float> scales) {
  return {.logits = std::move(logits),
          .is_sigmoid = is_sigmoid,
          .bias = std::move(choice_bias),
          .expert_groups = expert_groups,
          .kept_groups = kept_groups,
          .top_k = top_k,
          .normalizes = normalizes,
          .scales = std::move(scales)};
}

// The experts read the first input and the router the last, which may be the same.
Experts make_experts(Router router, std::shared_ptr<const Moe> moe, const std::vector<Formula>& inputs,
                     Place output, bool adds) {
  return Experts(std::move(router), std::move(moe), inputs.front(), inputs.back(), output, adds);
}

NetworkInput make_network_input(std::string name, size_t step, Place place, bool is_required) {
  return {.name = std::move(name), .step = step, .place = place, .is_required = is_required};
}

NetworkOutput make_network_output(size_t step, Formula formula) {
  return {.step = step, .formula = std::move(formula)};
}

// It holds the arrays that it points into.
struct HeldExchange {
  using Arrays = std::vector<std::optional<Floats>>;

  HeldExchange(Arrays given, Arrays wanted) : inputs(std::move(given)), outputs(std::move(wanted)) {
    for (const auto& input : inputs) exchange.inputs.push_back(input ? input->data() : nullptr);
    for (auto& output : outputs) exchange.outputs.push_back(output ? output->mutable_data() : nullptr);
  }

  Arrays inputs;
  Arrays outputs;
  Exchange exchange;
};

std::unique_ptr<Network> make_network(ExecutorPtr executor, std::vector<StepPtr> steps,
                                      std::vector<int> buffer_widths, py::handle knobs, int pass_rows,
                                      std::vector<NetworkInput> inputs, std::vector<NetworkOutput> outputs,
                                      bool only_reads_caches) {
  NetworkParts parts = {.buffer_widths = std::move(buffer_widths),
                        .steps = std::move(steps),
                        .knobs = {.kernels = &kernels_named(attribute<std::string>(knobs, "isa")),
                                  .threads = attribute<int>(knobs, "threads"),
                                  .share_bytes = attribute<int64_t>(knobs, "share_bytes")},
                        .pass_rows = pass_rows,
                        .only_reads_caches = only_reads_caches,
                        .inputs = std::move(inputs),
                        .outputs = std::move(outputs)};
  return std::make_unique<Network>(std::move(executor), std::move(parts));
}

std::unique_ptr<Sampler> new_sampler(const Network& network, py::handle settings) {
  // Python's top_k may be too large for any integer here.
  const double top_k = std::min<double>(attribute<double>(settings, "top_k"), network.vocabulary());
  return network.new_sampler({.repetition_penalty = attribute<float>(settings, "repetition_penalty"),
                              .temperature = attribute<float>(settings, "temperature"),
                              .top_k = int(top_k),
                              .top_p = attribute<double>(settings, "top_p"),
                              .log_min_p = attribute<float>(settings, "log_min_p"),
                              .seed = attribute<uint64_t>(settings, "seed")});
}

// Returns the logits, and the indices of the sequences in which some are not finite. It first calls
// require_room(bytes), unless all that it needs is a few rows of logits.
py::tuple run_network(const Network& network, const std::vector<Cache*>& caches,
                      std::vector<std::vector<int32_t>> tokens, const std::vector<int>& logit_rows,
                      const py::function& require_room, std::optional<py::array_t<int64_t>> step_ns,
                      Profile* profile, const HeldExchange* held) {
  constexpr int64_t kUncheckedBytes = 4 << 20;
  ForwardBatch batch = {.step_ns = step_ns ? step_ns->mutable_data() : nullptr,
                        .profile = profile,
                        .exchange = held ? &held->exchange : nullptr};
  int64_t rows = 0;
  for (size_t i = 0; i < caches.size(); ++i) {
    batch.continuations.push_back(
        {.cache = caches[i], .tokens = std::move(tokens[i]), .logit_rows = logit_rows[i]});
    rows += logit_rows[i];
  }

  const int64_t missing = network.missing_bytes(batch);
  const int64_t logits_bytes = rows * network.vocabulary() * kFloatBytes;
  if (missing > 0 || logits_bytes > kUncheckedBytes) require_room(missing + logits_bytes);
  Floats logits({rows, int64_t(network.vocabulary())});
  batch.logits = logits.mutable_data();

  std::vector<size_t> failed;
  without_gil([&] { failed = network.run(batch, check_signals); });
  return py::make_tuple(logits, failed);
}

int choose_token(Sampler& sampler, const Floats& logits, int position) {
  int token = 0;
  without_gil([&] { token = sampler.choose(logits.data(), position); });
  return token;
}

void note_tokens(Sampler& sampler, const std::vector<int>& tokens) {
  for (int token : tokens) sampler.note(token);
}

py::list stage_times(const Profile& profile) {
  py::list times;
  for (const StageTime& time : profile.times())
    times.append(py::make_tuple(time.part, time.name, time.shares, time.bytes, time.ns, time.busy_ns));
  return times;
}

void add_constants(py::module_& m) {
  m.attr("MAX_POSITIONS") = kMaxPositions;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  m.attr("MAX_INDEX_HEADS") = kMaxIndexHeads;
  m.attr("MAX_EXPERTS") = kMaxExperts;
  m.attr("EMBEDDING_GROUP") = kEmbeddingGroup;
  m.attr("LOGITS_BUFFER") = kLogitsBuffer;
  m.attr("GIVEN_ROW") = kGivenRow;
  m.attr("OPERATIONS") = as_python(kOperationNames);
}

void add_formulas(py::module_& m) {
  py::class_<Place>(m, "Place")
      .def(py::init<int, int, int, int, int>(), "buffer"_a, "first"_a, "size"_a, "heads"_a, "stride"_a);
  py::class_<Operation>(m, "Operation")
      .def(py::init(&make_operation), "kind"_a, "first"_a, "number"_a, "operand"_a, "weights"_a);
  py::class_<Formula>(m, "Formula")
      .def(py::init<std::vector<Place>, std::vector<Operation>>(), "pieces"_a, "operations"_a)
      .def_readonly("pieces", &Formula::pieces);
}

// keep_alive counts from `self`, which is 1. A step needs it for each array that it points into.
void add_steps(py::module_& m) {
  Shared<Step>(m, "Step");
  Shared<Elementwise, Step>(m, "Elementwise").def(py::init<Formula, Place>(), "formula"_a, "output"_a);
  Shared<Placeholder, Step>(m, "Placeholder").def(py::init());
  Shared<TokenEmbedding, Step>(m, "TokenEmbedding")
      .def(py::init(&make_token_embedding), "table"_a, "scales"_a, "dtype"_a, "output"_a,
           py::keep_alive<1, 2>(), py::keep_alive<1, 3>());
  Shared<RotaryEmbedding, Step>(m, "RotaryEmbedding")
      .def(py::init<std::vector<float>, std::vector<float>, int, Place, int>(), "frequencies"_a, "factors"_a,
           "period"_a, "output"_a, "ahead"_a);
  Shared<OpStep, Step>(m, "OpStep")
      .def(py::init<OpPtr, Formula, std::vector<Place>, bool>(), "op"_a, "input"_a, "outputs"_a, "adds"_a);
  Shared<Headwise, Step>(m, "Headwise")
      .def(py::init(&make_headwise), "rounding"_a, "matrices"_a, "knobs"_a, "factors"_a, "input"_a,
           "output"_a);
  Shared<Attention, Step>(m, "Attention")
      .def(py::init(&make_attention), "planes"_a, "window"_a, "scale"_a, "inputs"_a, "out"_a, "sinks"_a,
           "selection"_a, "kv_source"_a, "foreign_kv_step"_a);
  Shared<Indexer, Step>(m, "Indexer").def(py::init(&make_indexer), "planes"_a, "inputs"_a, "out"_a);
  Shared<DeltaRule, Step>(m, "DeltaRule")
      .def(py::init(&make_delta_rule), "inputs"_a, "out"_a, "sizes"_a, "convolution"_a, "decay_factors"_a,
           "rate_biases"_a, "norm"_a);
  py::class_<Router>(m, "Router")
      .def(py::init(&make_router), "logits"_a, "is_sigmoid"_a, "choice_bias"_a, "expert_groups"_a,
           "kept_groups"_a, "top_k"_a, "normalizes"_a, "scales"_a);
  Shared<Experts, Step>(m, "Experts")
      .def(py::init(&make_experts), "router"_a, "op"_a, "inputs"_a, "output"_a, "adds"_a);
}

void add_cache(py::module_& m) {
  py::class_<Cache>(m, "Cache")
      .def(py::init<const Cache&>(), "other"_a)
      .def("length", &Cache::length)
      .def("truncate", &Cache::truncate, "length"_a)
      .def("resumable", &Cache::resumable, "length"_a)
      .def("snapshot", &Cache::snapshot, "length"_a)
      .def("fill", &Cache::fill, "length"_a)
      .def("bytes", &Cache::bytes)
      .def("bytes_beside", &Cache::bytes_beside, "other"_a)
      .def("missing_bytes", &Cache::missing_bytes, "count"_a, "at_once"_a)
      .def("most_bytes", &Cache::most_bytes, "length"_a, "at_once"_a)
      .def("placement", &Cache::placement);
}

void add_network(py::module_& m) {
  py::class_<Sampler>(m, "Sampler")
      .def("note", note_tokens, "tokens"_a)
      .def("set_offset", &Sampler::set_offset, "token"_a, "offset"_a)
      .def("choose", choose_token, "logits"_a, "position"_a);
  py::class_<Profile>(m, "Profile").def(py::init()).def("times", stage_times);
  py::class_<NetworkInput>(m, "NetworkInput")
      .def(py::init(&make_network_input), "name"_a, "step"_a, "place"_a, "is_required"_a);
  py::class_<NetworkOutput>(m, "NetworkOutput").def(py::init(&make_network_output), "step"_a, "formula"_a);
  py::class_<HeldExchange>(m, "Exchange")
      .def(py::init<HeldExchange::Arrays, HeldExchange::Arrays>(), "inputs"_a, "outputs"_a);
  py::class_<Network>(m, "Network")
      .def(py::init(&make_network), "executor"_a, "steps"_a, "buffer_widths"_a, "knobs"_a, "pass_rows"_a,
           "inputs"_a, "outputs"_a, "only_reads_caches"_a = false,
           py::keep_alive<1, 3>())  // the steps' Python objects hold the embeddings
      .def("new_cache", &Network::new_cache)
      .def("new_sampler", new_sampler, "settings"_a)
      .def("run", run_network, "caches"_a, "tokens"_a, "logit_rows"_a, "require_room"_a, "step_ns"_a,
           "profile"_a, "exchange"_a)
      .def("programs_built", &Network::programs_built);
}

}  // namespace

void add_decoder(py::module_& m) {
  add_constants(m);
  add_formulas(m);
  add_steps(m);
  add_cache(m);
  add_network(m);
}

}  // namespace intelgemm
