#include <pybind11/stl.h>

#include "api/arrays.h"
#include "api/gil.h"
#include "api/parts.h"
#include "decoder/attention.h"
#include "decoder/experts.h"
#include "decoder/headwise.h"
#include "decoder/network.h"
#include "measure/made_up_cache.h"
#include "runtime/cpu.h"

namespace intelgemm {
namespace {

using namespace py::literals;

std::vector<float> as_vector(const Floats& values) { return {values.data(), values.data() + values.size()}; }

void add_steps(py::module_& m) {
  py::class_<Place>(m, "Place")
      .def(py::init<int, int, int>())
      .def_readonly("buffer", &Place::buffer)
      .def_readonly("first", &Place::first)
      .def_readonly("columns", &Place::columns);
  py::class_<Norm>(m, "Norm").def(py::init()).def(py::init([](const Floats& weights, float epsilon) {
    return Norm{as_vector(weights), epsilon};
  }));
  py::class_<Step, std::shared_ptr<Step>>(m, "Step");
  py::class_<OpStep, Step, std::shared_ptr<OpStep>>(m, "OpStep")
      .def(py::init<OpPtr, Place, Norm, std::vector<Place>, bool>());
  py::class_<Attention, Step, std::shared_ptr<Attention>>(m, "Attention")
      .def(py::init([](int layer, int heads, int window, float scale, Place queries, Place keys, Place values,
                       Place out, Norm query_norm, Norm key_norm, bool is_interleaved) {
        return Attention(
            {layer, heads, window, scale, queries, keys, values, out, query_norm, key_norm, is_interleaved});
      }));
  py::class_<Headwise, Step, std::shared_ptr<Headwise>>(m, "Headwise")
      .def(py::init([](int planes, std::vector<MatrixPtr> matrices, KnobTablePtr knobs, const Floats& factors,
                       Place input, Place output) {
        return Headwise(planes, matrices, knobs, as_vector(factors), input, output);
      }));
  py::class_<Router>(m, "Router")
      .def(py::init<OpPtr, bool, std::vector<float>, int, int, int, bool, float>());
  py::class_<Experts, Step, std::shared_ptr<Experts>>(m, "Experts")
      .def(py::init<Router, std::shared_ptr<const Moe>, Place, Norm>());
}

void add_cache(py::module_& m) {
  m.attr("MAX_POSITIONS") = kMaxPositions;
  m.attr("BLOCK_KEYS") = kBlockKeys;
  py::class_<CacheShape>(m, "CacheShape").def(py::init<int, int, int, int, bool>());
  py::class_<Cache>(m, "Cache")
      .def("missing_bytes", &Cache::missing_bytes)
      .def("fill", fill_cache)
      .def("copy",
           [](const Cache& cache, int positions) {
             std::unique_ptr<Cache> twin;
             without_gil([&] { twin = cache.copy(positions); });
             return twin;
           })
      .def("placement", [](const Cache& cache) { return placement_of(cache.memory()); });
}

void add_network(py::module_& m) {
  auto make = [](std::shared_ptr<Executor> executor, const py::array& embedding, int dtype,
                 const Floats& frequencies, float rotary_factor, CacheShape cache_shape,
                 std::vector<int> buffer_widths, std::vector<StepPtr> steps, Norm head_norm, OpPtr head,
                 py::handle knobs, int pass_rows) {
    const ConstView table{static_cast<const uint8_t*>(embedding.data()), embedding.strides(0),
                          int(embedding.shape(0)), int(embedding.shape(1)), Dtype(dtype)};
    const LightKnobs light{&kernels_named(knobs.attr("isa").cast<std::string>()),
                           knobs.attr("threads").cast<int>(), knobs.attr("share_bytes").cast<int64_t>()};
    return std::make_unique<Network>(executor, NetworkParts{table,
                                                            {as_vector(frequencies), rotary_factor},
                                                            cache_shape,
                                                            buffer_widths,
                                                            steps,
                                                            head_norm,
                                                            head,
                                                            light,
                                                            pass_rows});
  };
  auto run = [](const Network& network, const std::vector<Cache*>& caches, const std::vector<int>& lengths,
                const std::vector<std::vector<int32_t>>& tokens, bool all_logits,
                std::optional<py::array_t<int64_t>> ns) -> std::optional<Floats> {
    Request request{{}, {}, all_logits, nullptr, ns ? ns->mutable_data() : nullptr};
    for (size_t i = 0; i < caches.size(); ++i) {
      request.sequences.push_back({caches[i], lengths[i], int(request.tokens.size()), int(tokens[i].size())});
      request.tokens.insert(request.tokens.end(), tokens[i].begin(), tokens[i].end());
    }
    Floats logits({all_logits ? request.tokens.size() : caches.size(), size_t(network.parts().head->oc(0))});
    request.logits = logits.mutable_data();
    bool is_valid = false;
    without_gil([&] { is_valid = network.run(request, check_signals); });
    return is_valid ? std::optional(logits) : std::nullopt;
  };
  py::class_<Network>(m, "Network")
      .def(py::init(make), py::keep_alive<1, 3>())
      .def("new_cache", &Network::new_cache)
      .def("run", run);
}

}  // namespace

void add_decoder(py::module_& m) {
  add_steps(m);
  add_cache(m);
  add_network(m);
}

}  // namespace intelgemm
