// intelgemm._core. It is private: the Python package has checked whatever arrives here.
#include <pybind11/stl.h>

#include <system_error>

#include "ops/handles.h"
#include "ops/linear.h"
#include "ops/moe.h"
#include "python/arrays.h"
#include "python/callable.h"
#include "python/gil.h"
#include "python/knobs.h"
#include "python/measuring.h"
#include "runtime/cpu.h"
#include "runtime/float_mode.h"

namespace intelgemm {
namespace {

using namespace py::literals;

// For the roundings that NumPy does on our behalf.
struct FloatModeScope {
  std::optional<DefaultFloatMode> mode;
};

void add_cpu(py::module_& m) {
  m.attr("MAX_IC") = kMaxIc;
  m.attr("MAX_OC") = kMaxOc;
  m.attr("MAX_THREADS") = kMaxThreads;
  m.attr("MAX_OUTPUTS") = Layer::kMaxOutputs;
  m.def("family_names", family_names);
  m.def("refusal", refusal);
  m.def("assume_emulated_xeon", assume_emulated_xeon);
  m.def("try_threads", try_threads);
  py::class_<FloatModeScope>(m, "DefaultFloatMode")
      .def(py::init())
      .def("__enter__", [](FloatModeScope& scope) { scope.mode.emplace(); })
      .def("__exit__", [](FloatModeScope& scope, const py::args&) { scope.mode.reset(); });
  m.def("bind_error", [](int node) { return Pages(kPage, false).bind(node); });
}

void add_plans(py::module_& m) {
  m.attr("MAX_CHUNKS") = kMaxChunks;
  m.attr("MAX_STREAMS") = kMaxStreams;
  m.attr("MAX_DISTANCE") = kMaxDistance;
  m.attr("MAX_DECODE_ROWS") = kMaxDecodeRows;
  m.attr("MAX_BLOCK_ROWS") = kMaxBlockRows;
  m.attr("HINTS") = kHintNames;
  py::class_<Plans, std::shared_ptr<Plans>>(m, "Plans")
      .def(py::init([](const std::vector<std::pair<int64_t, py::object>>& table) {
        std::vector<Plan> plans;
        for (const auto& [max_mb, plan] : table) plans.push_back(plan_from(plan, max_mb, true));
        return Plans(std::move(plans));
      }));
  m.def("shares", [](py::handle plan, int64_t mb, int planes, int64_t ic, int64_t oc,
                     const std::vector<int>& group_ends) {
    py::list shares;
    for (const auto& boxes : describe_shares(plan_from(plan, mb, false), mb, planes, ic, oc, group_ends)) {
      py::list share;
      for (const Box& box : boxes)
        share.append(py::make_tuple(box.oc_start, box.oc_stop, box.ic_start, box.ic_stop));
      shares.append(share);
    }
    return shares;
  });
}

void add_executor(py::module_& m) {
  auto make = [](std::vector<int> cpus, std::vector<int> seat_of_cpu, std::vector<int> group_ends,
                 std::vector<int> group_of_cpu, const std::vector<std::pair<int, std::vector<int>>>& homes,
                 int64_t lookahead_bytes, bool lookahead, bool crowded,
                 const std::array<uintptr_t, 3>& openmp) {
    std::vector<Home> placed;
    for (const auto& [node, near] : homes) placed.push_back({node, near});
    TeamConfig config{std::move(cpus),         std::move(seat_of_cpu), std::move(group_ends),
                      std::move(group_of_cpu), lookahead_bytes,        crowded,
                      OpenMp(openmp)};
    return std::make_shared<Executor>(std::move(config), std::move(placed), lookahead);
  };
  py::class_<Executor, std::shared_ptr<Executor>>(m, "Executor")
      .def(py::init(make), "cpus"_a, "seat_of_cpu"_a, "group_ends"_a, "group_of_cpu"_a, "homes"_a,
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
          matrix = std::make_shared<Matrix>(weights.data(), scale.data(), bias ? bias->data() : nullptr, oc,
                                            ic, executor.config().group_ends, executor.homes());
        });
        return matrix;
      }))
      .def_property_readonly("ic", &Matrix::ic)
      .def_property_readonly("oc", &Matrix::oc)
      .def("extents",
           [](const Matrix& matrix) {
             std::vector<std::pair<uintptr_t, size_t>> extents;
             for (const Allocation& block : matrix.memory())
               extents.emplace_back(uintptr_t(block.data()), block.size());
             return extents;
           })
      .def("placement",
           [](const Matrix& matrix) {
             std::map<int, int64_t> totals;
             for (const Allocation& block : matrix.memory())
               count_by_node(block.data(), block.size(), totals);
             return totals;
           })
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

void add_layers(py::module_& m) {
  using ExecutorPtr = std::shared_ptr<Executor>;
  using LayerPtr = std::shared_ptr<Layer>;
  using Matrices = std::vector<std::shared_ptr<Matrix>>;
  using Tables = std::vector<std::shared_ptr<Plans>>;
  auto run = [](Layer& layer, uintptr_t x, int dtype, int64_t rows, const std::vector<uintptr_t>& addresses,
                uintptr_t ids, uintptr_t weights, int64_t top_k) {
    void* outputs[Layer::kMaxOutputs];
    for (int i = 0; i < layer.outputs(); ++i) outputs[i] = reinterpret_cast<void*>(addresses.at(size_t(i)));
    const Batch batch{reinterpret_cast<const void*>(x),
                      Dtype(dtype),
                      rows,
                      outputs,
                      reinterpret_cast<const int64_t*>(ids),
                      reinterpret_cast<const float*>(weights),
                      top_k};
    without_gil([&] { layer.run(batch); });
  };
  py::class_<Layer, LayerPtr>(m, "Layer")
      .def("prefetch", [](Layer& layer) { without_gil([&] { layer.prefetch(); }); })
      .def("run", run, "x"_a, "dtype"_a, "rows"_a, "outputs"_a, "ids"_a = 0, "weights"_a = 0, "top_k"_a = 0);
  py::class_<Expert>(m, "Expert").def(py::init([](const Matrices& parts, int activation) {
    return Expert(parts.at(0), parts.at(1), parts.at(2), Activation(activation));
  }));
  m.def("linear",
        [](ExecutorPtr executor, int planes, const Matrices& matrices,
           std::shared_ptr<Plans> plans) -> LayerPtr {
          return std::make_shared<Linear>(executor, planes,
                                          std::vector<MatrixPtr>(matrices.begin(), matrices.end()), plans);
        });
  m.def("gated_mlp",
        [](ExecutorPtr executor, int planes, const Expert& expert, const Tables& plans) -> LayerPtr {
          return std::make_shared<GatedMlp>(executor, planes, expert, plans.at(0), plans.at(1));
        });
  m.def("moe",
        [](ExecutorPtr executor, int planes, const std::vector<Expert>& experts, bool has_shared,
           const Tables& first, const Tables& second) -> LayerPtr {
          auto as_const = [](const Tables& tables) {
            return std::vector<PlansPtr>(tables.begin(), tables.end());
          };
          return std::make_shared<Moe>(executor, planes, experts, has_shared, as_const(first),
                                       as_const(second));
        });

  py::class_<Handle>(m, "Handle").def(py::init<LayerPtr>()).def_property_readonly("number", &Handle::number);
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
  add_cpu(m);
  add_plans(m);
  add_executor(m);
  add_matrix(m);
  add_layers(m);
  add_callable(m);
  add_measuring(m);
}
