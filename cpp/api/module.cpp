// intelgemm._core. It is private: the Python package has checked whatever arrives here.
#include <pybind11/stl.h>

#include <system_error>

#include "api/arrays.h"
#include "api/gil.h"
#include "api/handles.h"
#include "api/knobs.h"
#include "api/parts.h"
#include "formats/int8.h"
#include "ops/layer.h"
#include "ops/linear.h"
#include "ops/moe.h"
#include "runtime/cpu.h"
#include "runtime/float_mode.h"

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
  m.attr("CUT_INPUTS") = kInt8.cut_quads * kQuadInputs;
  m.attr("AMX_ROWS") = kAmxRows;
  m.attr("KNOBS") = knob_values();
  m.attr("DTYPES") = as_python(kDtypeNames);
  m.attr("GATE_ACTIVATIONS") = as_python(kActivationNames);
  m.attr("ACTIVITIES") = as_python(kActivityNames);
  m.attr("STATUSES") = as_python(kStatusNames);
  py::class_<Limits>(m, "Limits")
      .def_readonly("tile_rows", &Limits::tile_rows)
      .def_readonly("streamed_rows", &Limits::streamed_rows)
      .def("panels_in_registers", panels_in_registers);
  py::dict limits;
  for (const Family& family : families()) limits[family.name] = family.limits;
  m.attr("FAMILIES") = limits;
}

void add_cpu(py::module_& m) {
  m.def("refusal", refusal);
  m.def("assume_emulated_xeon", assume_emulated_xeon);
  m.def("try_threads", try_threads);
  py::class_<FloatModeScope>(m, "DefaultFloatMode")
      .def(py::init())
      .def("__enter__", [](FloatModeScope& scope) { scope.mode.emplace(); })
      .def("__exit__", [](FloatModeScope& scope, const py::args&) { scope.mode.reset(); });
  m.def("bind_error", [](int node) { return Pages(kPage, false).bind(node); });
}

void add_knobs(py::module_& m) {
  py::class_<KnobTable, std::shared_ptr<KnobTable>>(m, "KnobTable")
      .def(py::init([](const std::vector<std::pair<int64_t, py::object>>& table) {
        std::vector<KnobTable::Entry> entries;
        for (const auto& [max_rows, knobs] : table) {
          entries.push_back({max_rows, knobs_from(knobs)});
          entries.back().knobs.kernels = &kernels_named(knobs.attr("isa").cast<std::string>());
        }
        return KnobTable(std::move(entries));
      }));
  m.def("shares", [](py::handle knobs, int64_t mb, int planes, int64_t ic, int64_t oc,
                     const std::vector<int>& node_ends) {
    py::list shares;
    for (const auto& boxes : describe_shares(knobs_from(knobs), mb, planes, ic, oc, kInt8, node_ends)) {
      py::list share;
      for (const Box& box : boxes)
        share.append(py::make_tuple(box.oc_start, box.oc_stop, box.ic_start, box.ic_stop));
      shares.append(share);
    }
    return shares;
  });
}

void add_executor(py::module_& m) {
  auto make = [](std::vector<int> cpus, std::vector<int> seat_of_cpu, std::vector<int> node_ends,
                 std::vector<int> node_of_cpu, const std::vector<std::pair<int, std::vector<int>>>& homes,
                 int64_t lookahead_bytes, bool lookahead, bool crowded,
                 const std::array<uintptr_t, 3>& openmp) {
    std::vector<Home> placed;
    for (const auto& [node, near] : homes) placed.push_back({node, near});
    TeamConfig config{std::move(cpus),        std::move(seat_of_cpu), std::move(node_ends),
                      std::move(node_of_cpu), lookahead_bytes,        crowded,
                      OpenMp(openmp)};
    return std::make_shared<Executor>(std::move(config), std::move(placed), lookahead);
  };
  py::class_<Executor, std::shared_ptr<Executor>>(m, "Executor")
      .def(py::init(make), "cpus"_a, "seat_of_cpu"_a, "node_ends"_a, "node_of_cpu"_a, "homes"_a,
           "lookahead_bytes"_a, "lookahead"_a, "crowded"_a, "openmp"_a)
      .def("set_lookahead", &Executor::set_lookahead)
      .def("trace", [](Executor& executor, bool on) {
        py::list events;
        for (const Event& event : executor.trace(on))
          events.append(py::make_tuple(event.seat, int(event.activity), event.start_ns, event.end_ns));
        return events;
      });
}

void add_matrix(py::module_& m) {
  py::class_<Matrix, std::shared_ptr<Matrix>>(m, "Matrix")
      .def(py::init([](const Executor& executor, const Int8s& weights, const Floats& scale,
                       const std::optional<Floats>& bias) {
        std::shared_ptr<Matrix> matrix;
        const int64_t oc = weights.shape(0), ic = weights.shape(1);
        without_gil([&] {
          matrix =
              std::make_shared<Matrix>(kInt8, weights.data(), scale.data(), bias ? bias->data() : nullptr, oc,
                                       ic, executor.config().node_ends, executor.homes());
        });
        return matrix;
      }))
      .def_property_readonly("ic", &Matrix::ic)
      .def_property_readonly("oc", &Matrix::oc)
      .def("ranges",
           [](const Matrix& matrix) {
             std::vector<std::pair<uintptr_t, size_t>> ranges;
             for (const Allocation& block : matrix.memory())
               ranges.emplace_back(uintptr_t(block.data()), block.size());
             return ranges;
           })
      .def("placement", [](const Matrix& matrix) { return placement_of(matrix.memory()); })
      .def("unpack",
           [](const Matrix& matrix) {
             Int8s weights({matrix.oc(), matrix.ic()});
             Floats scale(matrix.oc());
             without_gil([&, to = weights.mutable_data(), scales = scale.mutable_data()] {
               matrix.unpack(to, scales, nullptr);
             });
             return py::make_tuple(weights, scale);
           })
      .def("bias", [](const Matrix& matrix) -> std::optional<Floats> {
        if (!matrix.has_bias()) return std::nullopt;
        Floats bias(matrix.oc());
        matrix.unpack(nullptr, nullptr, bias.mutable_data());
        return bias;
      });

  m.def("address", [](const py::array& array) { return uintptr_t(array.data()); });
  m.def("quantize_rows",
        [](const std::string& family, const py::array& x, int dtype, Int8s q, Floats scales) {
          const Kernels& kernels = kernels_named(family);
          const int64_t rows = q.shape(0), ic = q.shape(1);
          without_gil([&, to = q.mutable_data(), each = scales.mutable_data()] {
            quantize_rows(kernels, x.data(), Dtype(dtype), rows, ic, to, each);
          });
        });
}

void add_ops(py::module_& m) {
  py::class_<Op, std::shared_ptr<Op>>(m, "Op");
  py::class_<Linear, Op, std::shared_ptr<Linear>>(m, "Linear")
      .def(py::init<int, std::vector<MatrixPtr>, KnobTablePtr>());
  py::class_<MlpWeights>(m, "MlpWeights")
      .def(py::init([](MatrixPtr gate, MatrixPtr up, MatrixPtr down, int activation) {
        return MlpWeights(gate, up, down, Activation(activation));
      }));
  py::class_<GatedMlp, Op, std::shared_ptr<GatedMlp>>(m, "GatedMlp")
      .def(py::init<int, MlpWeights, KnobTablePtr, KnobTablePtr>());
  py::class_<Moe, Op, std::shared_ptr<Moe>>(m, "Moe").def(
      py::init<int, std::vector<MlpWeights>, bool, std::vector<KnobTablePtr>, std::vector<KnobTablePtr>>());
}

void add_layer(py::module_& m) {
  auto run = [](Layer& layer, uintptr_t x, int dtype, int64_t rows, const std::vector<uintptr_t>& addresses,
                uintptr_t ids, uintptr_t weights, int64_t top_k) {
    void* outputs[Layer::kMaxOutputs];
    for (int i = 0; i < layer.op().outputs(); ++i)
      outputs[i] = reinterpret_cast<void*>(addresses.at(size_t(i)));
    const Routing routing{reinterpret_cast<const int64_t*>(ids), reinterpret_cast<const float*>(weights),
                          top_k};
    without_gil([&] { layer.run({reinterpret_cast<const void*>(x), Dtype(dtype), rows, outputs, routing}); });
  };
  py::class_<Layer, std::shared_ptr<Layer>>(m, "Layer")
      .def(py::init<std::shared_ptr<Executor>, OpPtr>())
      .def("prefetch", [](Layer& layer) { without_gil([&] { layer.prefetch(); }); })
      .def("run", run, "x"_a, "dtype"_a, "rows"_a, "outputs"_a, "ids"_a = 0, "weights"_a = 0, "top_k"_a = 0);
  py::class_<Handle>(m, "Handle")
      .def(py::init<std::shared_ptr<Layer>>())
      .def_property_readonly("number", &Handle::number);
  m.attr("CALL_BY_HANDLE") = reinterpret_cast<uintptr_t>(&call_by_handle);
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
  add_constants(m);
  add_cpu(m);
  add_knobs(m);
  add_executor(m);
  add_matrix(m);
  add_ops(m);
  add_layer(m);
  add_callable(m);
  add_decoder(m);
  add_measuring(m);
}
