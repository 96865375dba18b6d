// intelgemm._core. It is private: the Python package has checked whatever arrives here.

#include "api/arrays.h"
#include "api/knobs.h"
#include "api/parts.h"
#include "ops/layer.h"
#include "ops/linear.h"
#include "ops/moe.h"

namespace intelgemm {
namespace {

using namespace py::literals;

// For the roundings that NumPy does on our behalf.
struct FloatModeScope {
  std::optional<DefaultFloatMode> mode;
};

// What Python must agree with. A tuple of names is in the order of their codes.
void add_constants(py::module_& m) {
  m.attr("MAX_IC") = kMaxIc;
  m.attr("MAX_OC") = kMaxOc;
  m.attr("MAX_THREADS") = kMaxThreads;
  m.attr("MAX_OUTPUTS") = Layer::kMaxOutputs;
  m.attr("MAX_DECODE_ROWS") = kMaxDecodeRows;
  m.attr("PANEL_WIDTH") = kPanelWidth;
  m.attr("BUNDLE_PANELS") = kBundlePanels;
  m.attr("MAX_SPLIT_ROWS") = kMaxSplitRows;
  m.attr("MAX_REPORTS") = kMaxReports;
  m.attr("AMX_ROWS") = kAmxRows;
  m.attr("KNOBS") = knob_values();
  m.attr("DTYPES") = as_python(kDtypeNames);
  m.attr("GATE_ACTIVATIONS") = as_python(kActivationNames);
  m.attr("ACTIVITIES") = as_python(kActivityNames);
  m.attr("INT8_CODE") = int(Dtype::int8);
  py::class_<Limits>(m, "Limits")
      .def_readonly("tile_rows", &Limits::tile_rows)
      .def_readonly("streamed_rows", &Limits::streamed_rows)
      .def("panels_in_registers", panels_in_registers);
  py::dict limits;
  for (const Family& family : families()) limits[family.name] = family.limits;
  m.attr("FAMILIES") = limits;
  m.def("refusal", refusal);
  m.def("assume_emulated_xeon", assume_emulated_xeon);
  m.def("umwait_refusal", umwait_refusal);
  m.def("try_threads", try_threads);
  py::class_<FloatModeScope>(m, "DefaultFloatMode")
      .def(py::init())
      .def("__enter__", [](FloatModeScope& scope) { scope.mode.emplace(); })
      .def("__exit__", [](FloatModeScope& scope, const py::args&) { scope.mode.reset(); });
  m.def("bind_error", [](int node) { return Pages(kPage, false).bind(node); });
}

void add_knobs(py::module_& m) {
  Shared<KnobTable>(m, "KnobTable").def(py::init([](std::vector<std::pair<int64_t, py::object>> table) {
    std::vector<KnobTable::Entry> entries;
    for (const auto& [max_rows, knobs] : table) {
      entries.push_back({max_rows, knobs_from(knobs)});
      entries.back().knobs.kernels = &kernels_named(knobs.attr("isa").cast<std::string>());
    }
    return KnobTable(std::move(entries));
  }));
  m.def("shares", [](py::handle knobs, int64_t mb, int planes, int64_t ic, int64_t oc, const Format& format,
                     const std::vector<int>& node_ends) {
    py::list shares;
    for (const auto& boxes : describe_shares(knobs_from(knobs), mb, planes, ic, oc, format, node_ends)) {
      py::list share;
      for (const Box& b : boxes) share.append(py::make_tuple(b.oc_start, b.oc_stop, b.ic_start, b.ic_stop));
      shares.append(share);
    }
    return shares;
  });
}

void add_executor(py::module_& m) {
  auto make = [](std::vector<int> cpus, std::vector<int> seat_of_cpu, std::vector<int> node_ends,
                 std::vector<int> node_of_cpu, const std::vector<std::pair<int, std::vector<int>>>& homes,
                 int64_t lookahead_bytes, bool lookahead, bool crowded, const OpenMp::Functions& openmp,
                 bool follows_host) {
    std::vector<Home> placed;
    for (const auto& [node, near] : homes) placed.push_back({node, near});
    TeamConfig config{std::move(cpus),        std::move(seat_of_cpu), std::move(node_ends),
                      std::move(node_of_cpu), lookahead_bytes,        crowded,
                      OpenMp(openmp),         follows_host,           placed[0].node >= 0};
    return std::make_shared<Executor>(std::move(config), std::move(placed), lookahead);
  };
  Shared<Executor>(m, "Executor")
      .def(py::init(make), "cpus"_a, "seat_of_cpu"_a, "node_ends"_a, "node_of_cpu"_a, "homes"_a,
           "lookahead_bytes"_a, "lookahead"_a, "crowded"_a, "openmp"_a, "follows_host"_a)
      .def("is_pinned", &Executor::is_pinned)
      .def("set_lookahead", &Executor::set_lookahead)
      .def("trace", [](Executor& executor, bool on) {
        py::list events;
        for (const Event& it : executor.trace(on))
          events.append(py::make_tuple(it.seat, int(it.activity), it.start_ns, it.end_ns, it.node, it.bytes));
        return events;
      });
}

void add_ops(py::module_& m) {
  py::class_<Rounding>(m, "Rounding");
  m.attr("ROUNDINGS") = std::map<std::string, Rounding>{
      {"int8", Rounding::int8}, {"int8x2", Rounding::int8x2}, {"int8+", Rounding::int8_plus}};
  Shared<Op>(m, "Op");
  Shared<Linear, Op>(m, "Linear").def(py::init<Rounding, std::vector<MatrixPtr>, KnobTablePtr>());
  py::class_<MlpWeights>(m, "MlpWeights")
      .def(py::init(
          [](MatrixPtr gate, MatrixPtr up, MatrixPtr down, int activation, float steepness, float limit) {
            return MlpWeights(gate, up, down, {Activation(activation), steepness, limit});
          }));
  Shared<GatedMlp, Op>(m, "GatedMlp").def(py::init<Rounding, MlpWeights, KnobTablePtr, KnobTablePtr>());
  Shared<Moe, Op>(m, "Moe").def(py::init<Rounding, std::vector<MlpWeights>, KnobTablePtr,
                                         std::vector<KnobTablePtr>, std::vector<KnobTablePtr>>());
  auto run = [](Layer& layer, uintptr_t x, int dtype, int64_t rows, const std::vector<uintptr_t>& addresses,
                int out_dtype, uintptr_t scales, uintptr_t ids, uintptr_t weights, int64_t top_k) {
    void* outputs[Layer::kMaxOutputs];
    for (int i = 0; i < layer.op().outputs(); ++i) outputs[i] = reinterpret_cast<void*>(addresses.at(i));
    Batch batch{reinterpret_cast<const void*>(x), Dtype(dtype), rows, outputs, Dtype(out_dtype)};
    batch.routing = {reinterpret_cast<const int64_t*>(ids), reinterpret_cast<const float*>(weights), top_k};
    batch.between_passes = check_signals;
    batch.scales = reinterpret_cast<const float*>(scales);
    without_gil([&] { layer.run(batch); });
  };
  Shared<Layer>(m, "Layer")
      .def(py::init<ExecutorPtr, OpPtr>())
      .def("prefetch", [](Layer& layer) { without_gil([&] { layer.prefetch(); }); })
      .def("run", run);
}

}  // namespace
}  // namespace intelgemm

PYBIND11_MODULE(_core, m) {
  using namespace intelgemm;
  py::register_local_exception_translator([](std::exception_ptr raised) {
    try {
      if (raised) std::rethrow_exception(raised);
    } catch (const std::system_error& error) {
      PyErr_SetObject(PyExc_OSError, py::make_tuple(error.code().value(), error.what()).ptr());
    }
  });
  Executor::around_long_wait = [](const std::function<void()>& wait) {
    if (Py_IsInitialized() && PyGILState_Check()) return without_gil(wait);
    wait();
  };
  add_constants(m);
  add_executor(m);
  add_matrix(m);
  add_knobs(m);
  add_ops(m);
  add_callable(m);
  add_c_interface(m);
  add_decoder(m);
  add_measuring(m);
}
