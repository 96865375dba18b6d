// intelgemm._core. It is private: the Python package has checked whatever arrives here.

#include <functional>
#include <map>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "api/gil.h"
#include "api/knobs.h"
#include "api/parts.h"
#include "ops/layer.h"
#include "ops/mlp.h"
#include "ops/moe.h"
#include "program/executor.h"
#include "runtime/cpu.h"
#include "runtime/float_mode.h"
#include "runtime/pages.h"
#include "schedule/shares.h"

namespace intelgemm {
namespace {

using namespace py::literals;

// For the roundings that NumPy does on our behalf.
struct FloatModeScope {
  std::optional<DefaultFloatMode> mode;
};

// What Python must agree with. A tuple of names is in the order of their codes.
void add_limits_and_codes(py::module_& m) {
  m.attr("MAX_IC") = kMaxIc;
  m.attr("MAX_OC") = kMaxOc;
  m.attr("MAX_THREADS") = kMaxThreads;
  m.attr("MAX_OUTPUTS") = Layer::kMaxOutputs;
  m.attr("MAX_DECODE_ROWS") = kMaxDecodeRows;
  m.attr("PANEL_WIDTH") = kPanelWidth;
  m.attr("BUNDLE_PANELS") = kBundlePanels;
  m.attr("MAX_SPLIT_ROWS") = kMaxSplitRows;
  m.attr("AMX_ROWS") = kAmxRows;
  m.attr("KNOBS") = knob_values();
  m.attr("DTYPES") = as_python(kDtypeNames);
  m.attr("GATE_ACTIVATIONS") = as_python(kActivationNames);
  m.attr("ACTIVITIES") = as_python(kActivityNames);
  m.attr("INT8_CODE") = int(Dtype::int8);
}

// What this CPU and this Linux can do.
void add_machine(py::module_& m) {
  py::class_<Limits>(m, "Limits")
      .def_readonly("tile_rows", &Limits::tile_rows)
      .def_readonly("streamed_rows", &Limits::streamed_rows)
      .def("panels_in_registers", panels_in_registers, "rows"_a);
  py::dict limits;
  for (const Family& family : families()) limits[family.name] = family.limits;
  m.attr("FAMILIES") = limits;
  m.def("refusal", refusal, "family"_a);
  m.def("assume_emulated_xeon", assume_emulated_xeon);
  m.def("umwait_refusal", umwait_refusal);
  m.def("try_threads", try_threads, "count"_a);
  m.def("bind_error", [](int node) { return Pages(kPage, false).bind(node); }, "node"_a);
  py::class_<FloatModeScope>(m, "DefaultFloatMode")
      .def(py::init())
      .def("__enter__", [](FloatModeScope& scope) { scope.mode.emplace(); })
      .def("__exit__", [](FloatModeScope& scope, const py::args&) { scope.mode.reset(); });
}

KnobTable make_knob_table(const std::vector<std::pair<int64_t, py::object>>& table) {
  std::vector<KnobTable::Entry> entries;
  for (const auto& [max_rows, source] : table) {
    Knobs knobs = knobs_from(source);
    knobs.kernels = &kernels_named(source.attr("isa").cast<std::string>());
    entries.push_back({max_rows, knobs});
  }
  return KnobTable(std::move(entries));
}

// For each thread, the boxes of the matrix that it multiplies.
py::list list_shares(py::handle knobs, int64_t mb, int planes, int64_t ic, int64_t oc, const Format& format,
                     const std::vector<int>& node_ends) {
  py::list shares;
  for (const auto& boxes : describe_shares(knobs_from(knobs), mb, planes, ic, oc, format, node_ends)) {
    py::list share;
    for (const Box& box : boxes)
      share.append(py::make_tuple(box.oc_start, box.oc_stop, box.ic_start, box.ic_stop));
    shares.append(share);
  }
  return shares;
}

void add_knobs(py::module_& m) {
  Shared<KnobTable>(m, "KnobTable").def(py::init(&make_knob_table), "table"_a);
  m.def("shares", list_shares, "knobs"_a, "mb"_a, "planes"_a, "ic"_a, "oc"_a, "format"_a, "node_ends"_a);
}

ExecutorPtr make_executor(std::vector<int> cpus, std::vector<int> seat_of_cpu, std::vector<int> node_ends,
                          std::vector<int> node_of_cpu,
                          const std::vector<std::pair<int, std::vector<int>>>& homes, int64_t lookahead_bytes,
                          bool lookahead, bool crowded, const OpenMp::Functions& openmp, bool follows_host) {
  std::vector<Home> placed;
  for (const auto& [node, near] : homes) placed.push_back({node, near});
  TeamConfig config{.cpus = std::move(cpus),
                    .seat_of_cpu = std::move(seat_of_cpu),
                    .node_ends = std::move(node_ends),
                    .node_of_cpu = std::move(node_of_cpu),
                    .lookahead_bytes = lookahead_bytes,
                    .crowded = crowded,
                    .openmp = OpenMp(openmp),
                    .follows_host = follows_host,
                    .binds = placed[0].node >= 0};
  return std::make_shared<Executor>(std::move(config), std::move(placed), lookahead);
}

// Turns tracing on or off, and returns the events so far.
py::list switch_tracing(Executor& executor, bool on) {
  py::list events;
  for (const Event& event : executor.trace(on)) {
    events.append(py::make_tuple(event.seat, int(event.activity), event.start_ns, event.end_ns, event.node,
                                 event.bytes));
  }
  return events;
}

// A caller that waits long for the team lets other Python threads run meanwhile.
void wait_without_gil(const std::function<void()>& wait) {
  if (Py_IsInitialized() && PyGILState_Check()) {
    without_gil(wait);
  } else {
    wait();
  }
}

void add_executor(py::module_& m) {
  Executor::around_long_wait = wait_without_gil;
  Shared<Executor>(m, "Executor")
      .def(py::init(&make_executor), "cpus"_a, "seat_of_cpu"_a, "node_ends"_a, "node_of_cpu"_a, "homes"_a,
           "lookahead_bytes"_a, "lookahead"_a, "crowded"_a, "openmp"_a, "follows_host"_a)
      .def("is_pinned", &Executor::is_pinned)
      .def("set_lookahead", &Executor::set_lookahead, "on"_a)
      .def("trace", switch_tracing, "on"_a);
}

MlpWeights make_mlp_weights(MatrixPtr gate, MatrixPtr up, MatrixPtr down, int activation, float steepness,
                            float limit) {
  const Gating gating{.activation = Activation(activation), .steepness = steepness, .limit = limit};
  return MlpWeights(gate, up, down, gating);
}

void add_ops(py::module_& m) {
  py::class_<Rounding>(m, "Rounding");
  m.attr("ROUNDINGS") = std::map<std::string, Rounding>{
      {"int8", Rounding::int8}, {"int8x2", Rounding::int8x2}, {"int8+", Rounding::int8_plus}};
  Shared<Op>(m, "Op");
  py::class_<MlpWeights>(m, "MlpWeights")
      .def(py::init(&make_mlp_weights), "gate"_a, "up"_a, "down"_a, "activation"_a, "steepness"_a, "limit"_a);
  Shared<GatedMlp, Op>(m, "GatedMlp")
      .def(py::init<Rounding, MlpWeights, KnobTablePtr, KnobTablePtr>(), "rounding"_a, "weights"_a, "first"_a,
           "second"_a);
  Shared<Moe, Op>(m, "Moe").def(py::init<Rounding, std::vector<MlpWeights>, KnobTablePtr,
                                         std::vector<KnobTablePtr>, std::vector<KnobTablePtr>>(),
                                "rounding"_a, "experts"_a, "shared_first"_a, "first"_a, "second"_a);
}

// Raises a std::system_error as an OSError with its errno.
void translate_system_error(std::exception_ptr raised) {
  try {
    if (raised) std::rethrow_exception(raised);
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, py::make_tuple(error.code().value(), error.what()).ptr());
  }
}

}  // namespace
}  // namespace intelgemm

PYBIND11_MODULE(_core, m) {
  using namespace intelgemm;
  py::register_local_exception_translator(translate_system_error);
  add_limits_and_codes(m);
  add_machine(m);
  add_executor(m);
  add_matrix(m);
  add_loading(m);
  add_knobs(m);
  add_ops(m);
  add_layer(m);
  add_callable(m);
  add_c_interface(m);
  add_decoder(m);
  add_guessing(m);
  add_measuring(m);
}
