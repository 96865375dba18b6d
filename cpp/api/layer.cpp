// Calls of a layer by address, which is how tensors and whatever Callable leaves to Python arrive.

#include "ops/layer.h"

#include <pybind11/stl.h>

#include <vector>

#include "api/arrays.h"
#include "api/gil.h"
#include "api/parts.h"
#include "ops/linear.h"

namespace intelgemm {
namespace {

using namespace py::literals;

void run_at_addresses(Layer& layer, uintptr_t x, int dtype, int64_t rows,
                      const std::vector<uintptr_t>& addresses, int out_dtype, uintptr_t scales, uintptr_t ids,
                      uintptr_t weights, int64_t top_k) {
  void* outputs[Layer::kMaxOutputs];
  for (int i = 0; i < layer.op().outputs(); ++i) outputs[i] = reinterpret_cast<void*>(addresses.at(i));
  Batch batch{.x = reinterpret_cast<const void*>(x),
              .dtype = Dtype(dtype),
              .rows = rows,
              .outputs = outputs,
              .out_dtype = Dtype(out_dtype)};
  batch.routing = {.ids = reinterpret_cast<const int64_t*>(ids),
                   .weights = reinterpret_cast<const float*>(weights),
                   .top_k = top_k};
  batch.between_passes = check_signals;
  batch.scales = reinterpret_cast<const float*>(scales);
  without_gil([&] { layer.run(batch); });
}

}  // namespace

void add_layer(py::module_& m) {
  m.def("address", [](const py::array& array) { return uintptr_t(array.data()); }, "array"_a);
  // Linear lies wholly in its header, so it is optimized as the file that binds it is.
  Shared<Linear, Op>(m, "Linear")
      .def(py::init<Rounding, std::vector<MatrixPtr>, KnobTablePtr>(), "rounding"_a, "matrices"_a, "knobs"_a);
  Shared<Layer>(m, "Layer")
      .def(py::init<ExecutorPtr, OpPtr>(), "executor"_a, "op"_a)
      .def("prefetch", [](Layer& layer) { without_gil([&] { layer.prefetch(); }); })
      .def("run", run_at_addresses, "x"_a, "dtype"_a, "rows"_a, "outputs"_a, "out_dtype"_a, "scales"_a,
           "ids"_a, "weights"_a, "top_k"_a);
}

}  // namespace intelgemm
