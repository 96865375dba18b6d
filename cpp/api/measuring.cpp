#include "api/arrays.h"
#include "api/knobs.h"
#include "api/parts.h"
#include "measure/baseline.h"
#include "measure/probe.h"

namespace intelgemm {
namespace {

const MeasuringKernels& measuring_kernels(const std::string& family) {
  [[maybe_unused]] const Kernels* kernels = &kernels_named(family);
#if defined(__x86_64__)
  if (kernels == &kAmx || kernels == &kVnni) return kVnniMeasuring;
  if (kernels == &kAvxVnni) return kAvxVnniMeasuring;
  if (kernels == &kAvx512) return kAvx512Measuring;
  if (kernels == &kAvx2) return kAvx2Measuring;
#endif
  if (kernels != &kPortable) throw py::value_error("the " + family + " family has no kernels for measuring");
  return kPortableMeasuring;
}

}  // namespace

void add_measuring(py::module_& m) {
  py::class_<ReadProbe>(m, "ReadProbe")
      .def(py::init<ExecutorPtr, int64_t>())
      .def("measure", [](ReadProbe& probe, const std::string& family, int streams, py::handle hint,
                         int distance, int64_t bytes, int calls) {
        const MeasuringKernels& kernels = measuring_kernels(family);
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

  auto make = [](const BaselineWeights& weights, const std::string& family, const OpenMp::Functions& openmp,
                 int threads, py::handle knobs) {
    const Knobs balanced = knobs.is_none() ? Knobs{} : knobs_from(knobs);
    return std::make_unique<Baseline>(weights, kernels_named(family), measuring_kernels(family),
                                      OpenMp(openmp), threads, knobs.is_none() ? nullptr : &balanced);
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
