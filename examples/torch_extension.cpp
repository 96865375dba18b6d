// A torch extension with an int8 kernel of its own, and the same operator on intelgemm's. docs/c.md builds
// it.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <intelgemm.h>
#include <torch/csrc/utils/pybind.h>

namespace {

// x is int8 [rows, ic] with a float32 scale for each row, and the result is bfloat16.
void check(const at::Tensor& x, const at::Tensor& x_scales) {
  TORCH_CHECK(x.is_cpu() && x.dim() == 2 && x.dtype() == at::kChar && x.stride(1) == 1,
              "x must be rows of int8");
  TORCH_CHECK(x_scales.is_contiguous() && x_scales.numel() == x.size(0), "x must have a scale for each row");
}

// Before: the weights are tensors, and the loop is the extension's.
at::Tensor own_linear(at::Tensor x, at::Tensor x_scales, at::Tensor weight, at::Tensor scales) {
  check(x, x_scales);
  TORCH_CHECK(weight.size(1) == x.size(1) && scales.numel() == weight.size(0), "the sizes do not fit");
  at::Tensor out = at::empty({x.size(0), weight.size(0)}, at::kBFloat16);
  const auto rows = x.accessor<int8_t, 2>(), channels = weight.accessor<int8_t, 2>();
  const float *row_scales = x_scales.data_ptr<float>(), *channel_scales = scales.data_ptr<float>();
  auto results = out.accessor<at::BFloat16, 2>();
  at::parallel_for(0, weight.size(0), 16, [&](int64_t begin, int64_t end) {
    for (int64_t channel = begin; channel < end; ++channel) {
      for (int64_t row = 0; row < rows.size(0); ++row) {
        int32_t sum = 0;
        for (int64_t i = 0; i < rows.size(1); ++i) sum += rows[row][i] * channels[channel][i];
        results[row][channel] = float(sum) * row_scales[row] * channel_scales[channel];
      }
    }
  });
  return out;
}

// After: Python has built the layer with `intelgemm.Linear.from_int8(weight, scales)`, and passes its handle.
at::Tensor linear(at::Tensor x, at::Tensor x_scales, uint64_t handle, int64_t oc) {
  check(x, x_scales);
  at::Tensor out = at::empty({x.size(0), oc}, at::kBFloat16);
  const ig_rows rows = {x.data_ptr(), IG_INT8, x.size(0), x.size(1), x.stride(0), x_scales.data_ptr<float>()};
  const ig_rows results = {out.data_ptr(), IG_BFLOAT16, x.size(0), oc, oc, nullptr};
  TORCH_CHECK(ig_call(handle, rows, results) == IG_OK, ig_error());
  return out;
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  if (ig_import() != 0) throw pybind11::error_already_set();
  module.def("own_linear", own_linear, pybind11::call_guard<pybind11::gil_scoped_release>());
  module.def("linear", linear, pybind11::call_guard<pybind11::gil_scoped_release>());
}
