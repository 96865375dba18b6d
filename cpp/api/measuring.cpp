// The roofline's probe and the baseline.

#include <memory>
#include <string>

#include "api/arrays.h"
#include "api/gil.h"
#include "api/knobs.h"
#include "api/parts.h"
#include "measure/baseline.h"
#include "measure/probe.h"
#include "runtime/cpu.h"

namespace intelgemm {
namespace {

using namespace py::literals;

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

double run_probe(ReadProbe& probe, const std::string& family, int streams, py::handle hint, int distance,
                 int64_t bytes, int calls) {
  const MeasuringKernels& kernels = measuring_kernels(family);
  const Read how{.streams = streams, .hint = hint_named(hint), .distance = distance};
  double gbps = 0;
  without_gil([&] { gbps = probe.measure(kernels, how, bytes, calls); });
  return gbps;
}

void set_baseline_matrix(BaselineWeights& matrices, int64_t index, const Int8s& weights,
                         const Floats& scale) {
  matrices.set(index, weights.data(), scale.data());
}

std::unique_ptr<Baseline> make_baseline(const BaselineWeights& weights, const std::string& family,
                                        const OpenMp::Functions& openmp, int threads, py::handle balanced) {
  const Knobs knobs = balanced.is_none() ? Knobs{} : knobs_from(balanced);
  return std::make_unique<Baseline>(weights, kernels_named(family), measuring_kernels(family), OpenMp(openmp),
                                    threads, balanced.is_none() ? nullptr : &knobs);
}

py::object run_baseline(Baseline& baseline, int64_t index, int64_t oc, py::handle rows) {
  const ArrayStruct& x = *py::detail::array_proxy(rows.ptr());
  const Dtype dtype = dtype_of(x).value();
  const int64_t mb = x.dimensions[0];
  py::object out = new_output(x, oc, mb * oc * size_of(dtype));
  baseline.run(index, x.data, dtype, int(mb), py::detail::array_proxy(out.ptr())->data);
  return out;
}

}  // namespace

void add_measuring(py::module_& m) {
  py::class_<ReadProbe>(m, "ReadProbe")
      .def(py::init<ExecutorPtr, int64_t>(), "executor"_a, "size"_a)
      .def("measure", run_probe, "isa"_a, "streams"_a, "hint"_a, "distance"_a, "size"_a, "calls"_a);
  py::class_<BaselineWeights>(m, "BaselineWeights")
      .def(py::init<int64_t, int64_t, int64_t, bool, bool>(), "oc"_a, "ic"_a, "count"_a, "in_panels"_a,
           "huge_pages"_a)
      .def("set", set_baseline_matrix, "index"_a, "weights"_a, "scale"_a);
  py::class_<Baseline>(m, "Baseline")
      .def(py::init(&make_baseline), "weights"_a, "isa"_a, "openmp"_a, "threads"_a, "balanced"_a,
           py::keep_alive<1, 2>())
      .def("run", run_baseline, "index"_a, "oc"_a, "x"_a);
}

}  // namespace intelgemm
