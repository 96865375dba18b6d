#include "python/measuring.h"

#include <pybind11/stl.h>

#include "measure/baseline.h"
#include "measure/probe.h"
#include "python/gil.h"
#include "python/knobs.h"

namespace intelgemm {

void add_measuring(py::module_& m) {
  py::class_<ReadProbe>(m, "ReadProbe")
      .def(py::init<std::shared_ptr<Executor>, int64_t>())
      .def("measure", [](ReadProbe& probe, const std::string& family, int streams, const std::string& hint,
                         int distance, int64_t bytes, int calls) {
        const Kernels& kernels = kernels_named(family);
        const Read how{streams, hint_named(hint), distance};
        double gbps = 0;
        without_gil([&] { gbps = probe.measure(kernels, how, bytes, calls); });
        return gbps;
      });

  py::class_<BaselineWeights>(m, "BaselineWeights")
      .def(py::init<int64_t, int64_t, int64_t, bool, bool>())
      .def("set", [](BaselineWeights& self, int64_t index, const Int8s& weights, const Floats& scale) {
        self.set(index, weights.data(), scale.data());
      });

  auto make = [](const BaselineWeights& weights, const std::string& family,
                 const std::array<uintptr_t, 3>& openmp, int threads, py::handle knobs) {
    const Plan plan = knobs.is_none() ? Plan{} : plan_from(knobs, 0, false);
    return std::make_unique<Baseline>(weights, kernels_named(family), OpenMp(openmp), threads,
                                      knobs.is_none() ? nullptr : &plan);
  };
  py::class_<Baseline>(m, "Baseline")
      .def(py::init(make), py::keep_alive<1, 2>())
      .def("run", [](Baseline& self, int64_t index, int64_t oc, py::handle rows) {
        const ArrayStruct& x = *py::detail::array_proxy(rows.ptr());
        py::object out = new_output(x, oc, x.dimensions[0] * oc * size_of(dtype_of(x).value()));
        self.run(index, x.data, *dtype_of(x), int(x.dimensions[0]), py::detail::array_proxy(out.ptr())->data);
        return out;
      });
}

}  // namespace intelgemm
