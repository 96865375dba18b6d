// The steps of a network, its caches and the network itself.

#include "api/arrays.h"
#include "api/knobs.h"
#include "api/parts.h"
#include "decoder/attention.h"
#include "decoder/delta_rule.h"
#include "decoder/embeddings.h"
#include "decoder/experts.h"
#include "decoder/indexer.h"
#include "decoder/multiplies.h"
#include "decoder/network.h"

namespace intelgemm {
namespace {

using MaybePlace = std::optional<Place>;

std::vector<float> as_vector(const Floats& values) { return {values.data(), values.data() + values.size()}; }

void add_steps(py::module_& m) {
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  m.attr("LOGITS_BUFFER") = kLogitsBuffer;
  m.attr("OPERATIONS") = as_python(kOperationNames);
  py::class_<Place>(m, "Place").def(py::init<int, int, int, int, int>());
  auto operation = [](int kind, int first, float number, MaybePlace operand, const Floats& weights) {
    const Norm norm{as_vector(weights), number};
    return Operation{Operation::Kind(kind), first, number, operand.value_or(Place{}), norm};
  };
  py::class_<Operation>(m, "Operation").def(py::init(operation));
  py::class_<Formula>(m, "Formula")
      .def(py::init<std::vector<Place>, std::vector<Operation>>())
      .def_readonly("pieces", &Formula::pieces);

  Shared<Step>(m, "Step");
  Shared<Elementwise, Step>(m, "Elementwise").def(py::init<Formula, Place>());
  Shared<OpStep, Step>(m, "OpStep").def(py::init<OpPtr, Formula, std::vector<Place>, bool>());
  Shared<RotaryEmbedding, Step>(m, "RotaryEmbedding").def(py::init<std::vector<float>, float, Place>());

  auto embedding = [](const py::array& table, std::optional<Floats> scales, int dtype, Place output) {
    const auto* const data = static_cast<const uint8_t*>(table.data());
    const ConstView view{data, table.strides(0), int(table.shape(0)), int(table.shape(1)), Dtype(dtype)};
    return TokenEmbedding(view, output, scales ? scales->data() : nullptr);
  };
  m.attr("EMBEDDING_GROUP") = kEmbeddingGroup;
  Shared<TokenEmbedding, Step>(m, "TokenEmbedding")
      .def(py::init(embedding), py::keep_alive<1, 2>(), py::keep_alive<1, 3>());

  auto attention = [](int planes, int window, float scale, std::vector<Formula> inputs, Place out,
                      const Floats& sinks, MaybePlace selection, std::shared_ptr<Attention> lender) {
    inputs.resize(3);
    return Attention({planes, window, scale, inputs[0], inputs[1], inputs[2], out, as_vector(sinks),
                      selection.value_or(Place{}), lender});
  };
  Shared<Attention, Step>(m, "Attention").def(py::init(attention));
  auto indexer = [](int planes, std::array<Formula, 3> inputs, Place out) {
    return Indexer({planes, inputs[0], inputs[1], inputs[2], out});
  };
  m.attr("MAX_INDEX_HEADS") = kMaxBatchQueries;
  Shared<Indexer, Step>(m, "Indexer").def(py::init(indexer));
  auto delta_rule = [](std::array<Place, 6> in, Place out, py::handle sizes, const Floats& convolution,
                       const Floats& factors, const Floats& biases, const Floats& norm) {
    auto count = [&](const char* name) { return sizes.attr(name).cast<int>(); };
    DeltaSettings settings{in[0], in[1], in[2], in[3], in[4], in[5], out, count("key_size")};
    settings.heads_alternate = count("heads_alternate");
    settings.taps = count("taps");
    settings.convolution = as_vector(convolution);
    settings.decay_factors = as_vector(factors);
    settings.rate_biases = as_vector(biases);
    settings.norm = {as_vector(norm), sizes.attr("epsilon").cast<float>()};
    return DeltaRule(settings);
  };
  Shared<DeltaRule, Step>(m, "DeltaRule").def(py::init(delta_rule));

  auto sample = [](Formula formula, Floats out) { return Sample(formula, out.mutable_data()); };
  Shared<Sample, Step>(m, "Sample").def(py::init(sample), py::keep_alive<1, 3>());

  auto headwise = [](Rounding rounding, std::vector<MatrixPtr> matrices, KnobTablePtr knobs,
                     const Floats& factors, Place input, Place output) {
    return Headwise(rounding, matrices, knobs, as_vector(factors), input, output);
  };
  Shared<Headwise, Step>(m, "Headwise").def(py::init(headwise));

  auto router = [](OpPtr logits, std::vector<float> bias, std::vector<float> scales, py::handle mixture) {
    auto count = [&](const char* name) { return mixture.attr(name).cast<int>(); };
    return Router{logits,         count("is_sigmoid") != 0, bias,  count("sets"), count("kept_sets"),
                  count("top_k"), count("normalizes") != 0, scales};
  };
  m.attr("MAX_EXPERTS") = kMaxExperts;
  py::class_<Router>(m, "Router").def(py::init(router));
  Shared<Experts, Step>(m, "Experts")
      .def(py::init<Router, std::shared_ptr<const Moe>, std::vector<Formula>, Place, bool>());
}

void add_cache(py::module_& m) {
  m.attr("MAX_POSITIONS") = kMaxPositions;
  auto placement = [](const Cache& cache) {
    std::map<int, int64_t> totals;
    cache.for_each_state([&](const State& state) { state.count_placement(totals); });
    return totals;
  };
  py::class_<Cache>(m, "Cache")
      .def(py::init<const Cache&>())
      .def("length", &Cache::length)
      .def("bytes", &Cache::bytes)
      .def("bytes_beside", &Cache::bytes_beside, py::arg("other"))
      .def("most_bytes", &Cache::most_bytes, py::arg("length"), py::arg("at_once"))
      .def("resumable", &Cache::resumable, py::arg("length"))
      .def("truncate", &Cache::truncate)
      .def("snapshot", &Cache::snapshot)
      .def("missing_bytes", &Cache::missing_bytes)
      .def("fill", &Cache::fill)
      .def("placement", placement);
}

// Returns the logits, and the indices of the sequences in which some are not finite. It first calls
// require_room(bytes), unless all that it needs is a few rows of logits.
py::tuple run(const Network& network, const std::vector<Cache*>& caches,
              std::vector<std::vector<int32_t>> tokens, const std::vector<int>& wanted,
              const py::function& require_room, std::optional<py::array_t<int64_t>> ns, Profile* profile) {
  constexpr int64_t kUncheckedBytes = 4 << 20;
  Request request;
  int64_t rows = 0;
  for (size_t i = 0; i < caches.size(); ++i) {
    request.sequences.push_back({caches[i], std::move(tokens[i]), wanted[i]});
    rows += wanted[i];
  }
  const int64_t missing = network.missing_bytes(request);
  const int64_t logits_bytes = rows * network.vocabulary() * kFloatBytes;
  if (missing > 0 || logits_bytes > kUncheckedBytes) require_room(missing + logits_bytes);
  Floats logits({rows, int64_t(network.vocabulary())});
  request.logits = logits.mutable_data();
  request.ns = ns ? ns->mutable_data() : nullptr;
  request.profile = profile;
  std::vector<size_t> failed;
  without_gil([&] { failed = network.run(request, check_signals); });
  return py::make_tuple(logits, failed);
}

void add_network(py::module_& m) {
  auto choose = [](Sampler& sampler, const Floats& logits) {
    int token = 0;
    without_gil([&] { token = sampler.choose(logits.data()); });
    return token;
  };
  auto note = [](Sampler& sampler, const std::vector<int>& tokens) {
    for (int token : tokens) sampler.note(token);
  };
  py::class_<Sampler>(m, "Sampler")
      .def("choose", choose)
      .def("note", note)
      .def("set_offset", &Sampler::set_offset, py::arg("token"), py::arg("offset"));
  py::class_<Profile>(m, "Profile").def(py::init()).def("times", [](const Profile& profile) {
    py::list times;
    for (const StageTime& time : profile.times())
      times.append(py::make_tuple(time.part, time.name, time.shares, time.bytes, time.ns, time.busy_ns));
    return times;
  });
  auto make = [](ExecutorPtr executor, std::vector<StepPtr> steps, std::vector<int> buffer_widths,
                 py::handle knobs, int pass_rows) {
    const LightKnobs light{&kernels_named(knobs.attr("isa").cast<std::string>()),
                           knobs.attr("threads").cast<int>(), knobs.attr("share_bytes").cast<int64_t>()};
    return std::make_unique<Network>(executor, NetworkParts{buffer_widths, steps, light, pass_rows});
  };
  auto new_sampler = [](const Network& network, py::handle settings) {
    auto real = [&](const char* name) { return settings.attr(name).cast<double>(); };
    const int top_k = int(std::min<double>(real("top_k"), network.vocabulary()));
    return network.new_sampler({float(real("repetition_penalty")), float(real("temperature")), top_k,
                                real("top_p"), settings.attr("seed").cast<uint64_t>(),
                                float(real("log_min_p"))});
  };
  py::class_<Network>(m, "Network")
      .def(py::init(make), py::keep_alive<1, 3>())  // the steps' Python objects hold the embeddings
      .def("new_cache", &Network::new_cache)
      .def("new_sampler", new_sampler)
      .def("run", run);
}

}  // namespace

void add_decoder(py::module_& m) {
  add_steps(m);
  add_cache(m);
  add_network(m);
}

}  // namespace intelgemm
