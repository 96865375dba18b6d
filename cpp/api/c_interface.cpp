// The functions behind intelgemm.h. No exception leaves them.
#include <intelgemm.h>

#include <cstdarg>
#include <cstdio>
#include <mutex>
#include <random>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "api/parts.h"
#include "base/view.h"
#include "ops/layer.h"
#include "runtime/per_process.h"

namespace intelgemm {
namespace {

namespace py = pybind11;
using namespace py::literals;

static_assert(IG_FLOAT32 == int(Dtype::float32) && IG_BFLOAT16 == int(Dtype::bfloat16) &&
              IG_FLOAT16 == int(Dtype::float16) && IG_INT8 == int(Dtype::int8));

// Layers by number. A number is never reused, so a stale one is an error and not a crash.
struct Registry {
  std::mutex mutex;
  std::unordered_map<int64_t, LayerPtr> layers;
  // A random start, so that a number frozen into code that another process cached names no layer here.
  int64_t next = int64_t(std::random_device()() >> 2) << 32 | 1;
};

LayerPtr find_layer(int64_t number) {
  Registry& registry = fork_safe_global<Registry>();
  std::lock_guard lock(registry.mutex);
  const auto found = registry.layers.find(number);
  return found == registry.layers.end() ? nullptr : found->second;
}

// Keeps the layer reachable by `number` while it lives. It holds the layer, so that none ends under the lock.
struct Handle : Uncopyable {
  explicit Handle(LayerPtr layer) : layer(std::move(layer)) {
    std::lock_guard lock(registry.mutex);
    number = registry.next++;
    registry.layers.emplace(number, this->layer);
  }
  ~Handle() {
    std::lock_guard lock(registry.mutex);
    registry.layers.erase(number);
  }
  Registry& registry = fork_safe_global<Registry>();
  const LayerPtr layer;
  int64_t number;
};

thread_local char last_error[200] = "";

// Leaves a message for the table's `error`, and returns the code.
__attribute__((format(printf, 2, 3))) int fail(int code, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  return code;
}

int64_t bytes_spanned(const ig_rows& a) {
  return ((a.rows - 1) * a.stride + a.columns) * size_of(Dtype(a.dtype));
}

int check_rows(const Op& op, const ig_rows& x, const ig_rows& out) {
  if (x.dtype < IG_FLOAT32 || x.dtype > IG_INT8) return fail(IG_BAD_ARGUMENT, "x has no dtype %d", x.dtype);
  if (out.dtype < IG_FLOAT32 || out.dtype > IG_FLOAT16)
    return fail(IG_BAD_ARGUMENT, "out's dtype must be a float type, got %d", out.dtype);
  if (x.columns != op.ic())
    return fail(IG_WRONG_IC, "x must have shape [..., %d], got [..., %ld]", op.ic(), x.columns);
  if (out.columns != op.all_ocs())
    return fail(IG_WRONG_OC, "out must have shape [..., %ld], got [..., %ld]", op.all_ocs(), out.columns);
  if (x.rows < 0 || out.rows != x.rows)
    return fail(IG_BAD_ARGUMENT, "x and out must have as many rows, got %ld and %ld", x.rows, out.rows);
  for (const ig_rows* each : {&x, &out}) {
    const char* const name = each == &x ? "x" : "out";
    if (x.rows > 0 && !each->data) return fail(IG_BAD_ARGUMENT, "%s's data is null", name);
    if (x.rows > 1 && (each->stride < each->columns || each->stride > (int64_t{1} << 56) / x.rows))
      return fail(IG_BAD_ARGUMENT, "%s's stride cannot be %ld, with %ld columns", name, each->stride,
                  each->columns);
  }
  if (x.rows > 0 && x.dtype == IG_INT8 && !x.scales)
    return fail(IG_BAD_ARGUMENT, "x is IG_INT8, and its scales are null");
  return IG_OK;
}

struct GivenRouting {
  const int32_t* ids;
  const float* weights;
  int top_k;

  bool is_valid() const { return top_k == 0 || (top_k > 0 && ids && weights); }
};

// Any input may overlap `out`, which an earlier pass would write before a later one had read it. So the small
// inputs are always copied, and x if it does overlap.
void run_checked(Layer& layer, const ig_rows& x, const ig_rows& out, const GivenRouting* routing) {
  const Op& op = layer.op();
  void* outputs[Layer::kMaxOutputs];
  outputs[0] = out.data;
  for (int i = 1; i < op.outputs(); ++i)
    outputs[i] = static_cast<uint8_t*>(outputs[i - 1]) + int64_t(op.oc(i - 1)) * size_of(Dtype(out.dtype));
  Batch batch{.x = x.data,
              .dtype = Dtype(x.dtype),
              .rows = x.rows,
              .outputs = outputs,
              .out_dtype = Dtype(out.dtype)};
  batch.x_stride = x.rows > 1 ? x.stride : x.columns;
  batch.out_stride = x.rows > 1 ? out.stride : out.columns;

  std::vector<float> scales;
  if (x.dtype == IG_INT8) scales.assign(x.scales, x.scales + x.rows);
  batch.scales = scales.data();

  std::vector<uint8_t> x_copy;
  if (overlap(x.data, bytes_spanned(x), out.data, bytes_spanned(out))) {
    const auto* const bytes = static_cast<const uint8_t*>(x.data);
    x_copy.assign(bytes, bytes + bytes_spanned(x));
    batch.x = x_copy.data();
  }

  std::vector<int64_t> ids;
  std::vector<float> weights;
  if (routing) {
    ids.assign(routing->ids, routing->ids + x.rows * routing->top_k);
    weights.assign(routing->weights, routing->weights + x.rows * routing->top_k);
    batch.routing = {.ids = ids.data(), .weights = weights.data(), .top_k = routing->top_k};
  }
  layer.run(batch);
}

int run_by_handle(uint64_t handle, const ig_rows& x, const ig_rows& out, const GivenRouting* routing) noexcept
    try {
  const LayerPtr layer = find_layer(int64_t(handle));
  if (!layer) return fail(IG_STALE_HANDLE, "handle must be that of a layer that is alive in this process");
  const Op& op = layer->op();
  if (op.takes_routing() != bool(routing))
    return fail(IG_BAD_ARGUMENT, routing ? "handle is not that of an MoE, so it takes no ids"
                                         : "handle is that of an MoE, which needs ids and weights");
  const int code = check_rows(op, x, out);
  if (code != IG_OK || x.rows == 0) return code;
  if (routing && !routing->is_valid())
    return fail(IG_BAD_ARGUMENT, "top_k must not be negative, nor ids or weights null; top_k is %d",
                routing->top_k);
  run_checked(*layer, x, out, routing);
  return IG_OK;
} catch (const std::bad_alloc& error) {
  return fail(IG_OUT_OF_MEMORY, "no memory is left for the call's buffers: %s", error.what());
} catch (const std::invalid_argument& error) {
  return fail(IG_BAD_ARGUMENT, "%s", error.what());
} catch (const std::exception& error) {
  return fail(IG_FAILED, "%s", error.what());
}

int call_by_handle(uint64_t handle, const ig_rows* x, const ig_rows* out) {
  return run_by_handle(handle, *x, *out, nullptr);
}

int call_moe_by_handle(uint64_t handle, const ig_rows* x, const int32_t* ids, const float* weights, int top_k,
                       const ig_rows* out) {
  const GivenRouting routing{.ids = ids, .weights = weights, .top_k = top_k};
  return run_by_handle(handle, *x, *out, &routing);
}

const char* error_message() { return last_error; }

constexpr ig_table kTable = {.call = call_by_handle, .call_moe = call_moe_by_handle, .error = error_message};

const ig_table* table_of_version(int version) {
  if (version <= IG_VERSION) return &kTable;
  PyErr_Format(PyExc_ImportError, "intelgemm.h version %d is needed; %d is installed", version, IG_VERSION);
  return nullptr;
}

// What Numba's disk caches from before the table call. `widths` holds x's and out's, and gets the layer's.
int64_t call_by_handle_v1(int64_t handle, void* x, void* out, int64_t dtype, int64_t rows, int64_t* widths) {
  auto contiguous = [&](void* data, int64_t columns) {
    return ig_rows{.data = data,
                   .dtype = int(dtype),
                   .rows = rows,
                   .columns = columns,
                   .stride = columns,
                   .scales = nullptr};
  };
  const int code =
      run_by_handle(uint64_t(handle), contiguous(x, widths[0]), contiguous(out, widths[1]), nullptr);
  if (code == IG_OK) return code;
  if (const LayerPtr layer = find_layer(handle)) {
    widths[0] = layer->op().ic();
    widths[1] = layer->op().all_ocs();
  }
  return code;
}

}  // namespace

void add_c_interface(py::module_& m) {
  py::class_<Handle>(m, "Handle")
      .def(py::init<LayerPtr>(), "layer"_a)
      .def_readonly("number", &Handle::number);
  static auto* find = &table_of_version;
  m.attr("C_API") = py::capsule(&find, "intelgemm._core.C_API");
  // For Numba, by the names under which its caches know them.
  py::dict symbols;
  symbols["intelgemm_call_by_handle_v1"] = uintptr_t(&call_by_handle_v1);
  symbols["intelgemm_call"] = uintptr_t(kTable.call);
  symbols["intelgemm_call_moe"] = uintptr_t(kTable.call_moe);
  symbols["intelgemm_error"] = uintptr_t(kTable.error);
  m.attr("C_SYMBOLS") = symbols;
  m.attr("C_OUT_OF_MEMORY") = int(IG_OUT_OF_MEMORY);
  m.attr("C_FAILED") = int(IG_FAILED);
}

}  // namespace intelgemm
