// The base class of the Python layers. It runs the usual call itself, and passes any other to their `_call`.

#include <algorithm>
#include <memory>
#include <optional>
#include <stdexcept>
#include <vector>

#include "api/arrays.h"
#include "api/gil.h"
#include "api/parts.h"
#include "base/view.h"
#include "ops/layer.h"

namespace intelgemm {
namespace {

using namespace py::literals;

struct Callable {
  PyObject ob_base;
  std::shared_ptr<Layer> layer;
  bool returns_tuple;
  bool takes_routing;
};

// Whether `out` can be written as it is: dense, of the result's shape and dtype, and clear of x.
// `column_bytes` is the size of one value of every row.
bool fits(PyObject* out, const ArrayStruct& x, int64_t column_bytes, const Op& op) {
  const ArrayStruct* y = as_dense(out);
  return y && y->descr == x.descr && y->nd == x.nd && (y->flags & NumPy::NPY_ARRAY_WRITEABLE_) &&
         y->dimensions[y->nd - 1] == op.oc(0) &&
         std::equal(x.dimensions, x.dimensions + x.nd - 1, y->dimensions) &&
         !overlap(x.data, column_bytes * op.ic(), y->data, column_bytes * op.oc(0));
}

// An MoE's ids and weights. They are copied, since the caller's other threads could change the arrays between
// their check and their use.
struct RoutingCopy {
  std::vector<int64_t> ids;
  std::vector<float> weights;
  int64_t top_k = 0;

  // Takes them from the arguments after x. Returns false unless they are dense, and match x.
  bool read(PyObject* args, const ArrayStruct& x, int64_t rows) {
    const ArrayStruct* given_ids = as_dense(PyTuple_GET_ITEM(args, 1));
    const ArrayStruct* given_weights = as_dense(PyTuple_GET_ITEM(args, 2));
    if (!given_ids || !given_weights || given_ids->nd != x.nd || given_weights->nd != x.nd) return false;
    const auto* shape = given_ids->dimensions;
    if (!std::equal(shape, shape + x.nd - 1, x.dimensions) ||
        !std::equal(shape, shape + x.nd, given_weights->dimensions))
      return false;
    top_k = shape[x.nd - 1];
    const int64_t count = rows * top_k;
    if (!copy<float>(*given_weights, count, weights)) return false;
    if (copy<int64_t>(*given_ids, count, ids)) return true;
    return copy<int32_t>(*given_ids, count, ids);
  }

 private:
  // Returns false unless the array holds aligned values of type Given.
  template <class Given, class Wanted>
  static bool copy(const ArrayStruct& array, int64_t count, std::vector<Wanted>& to) {
    static PyObject* const descriptor = py::dtype::of<Given>().release().ptr();
    if (array.descr != descriptor || !(array.flags & NumPy::NPY_ARRAY_ALIGNED_)) return false;
    const auto* values = reinterpret_cast<const Given*>(array.data);
    to.assign(values, values + count);
    return true;
  }
};

// The argument `out`, which is None by default. Null if there is any other keyword.
PyObject* out_argument(PyObject* kwargs) {
  if (!kwargs || PyDict_Size(kwargs) == 0) return Py_None;
  static PyObject* const kOut = PyUnicode_InternFromString("out");
  return PyDict_Size(kwargs) == 1 ? PyDict_GetItem(kwargs, kOut) : nullptr;
}

// Runs the layer, and returns its result. Returns nothing, and leaves the call to Python, unless the
// arguments are right and need no copy.
py::object call_directly(const Callable& self, PyObject* args, PyObject* kwargs) {
  if (!self.layer || PyTuple_GET_SIZE(args) != (self.takes_routing ? 3 : 1)) return {};
  PyObject* const out = out_argument(kwargs);
  if (!out) return {};
  const Op& op = self.layer->op();
  const ArrayStruct* x = as_dense(PyTuple_GET_ITEM(args, 0));
  if (!x || x->dimensions[x->nd - 1] != op.ic()) return {};
  const std::optional<Dtype> dtype = dtype_of(*x);
  if (!dtype) return {};
  int64_t rows = 1;
  for (int axis = 0; axis + 1 < x->nd; ++axis) rows *= x->dimensions[axis];
  const int64_t column_bytes = rows * size_of(*dtype);
  RoutingCopy routing;
  if (self.takes_routing && !routing.read(args, *x, rows)) return {};

  py::object result;
  void* outputs[Layer::kMaxOutputs];
  auto fresh = [&](int index) { return new_output(*x, op.oc(index), column_bytes * op.oc(index)); };
  if (self.returns_tuple) {
    if (out != Py_None) return {};
    result = py::tuple(op.outputs());
    for (int index = 0; index < op.outputs(); ++index) {
      PyObject* array = fresh(index).release().ptr();
      PyTuple_SET_ITEM(result.ptr(), index, array);
      outputs[index] = py::detail::array_proxy(array)->data;
    }
  } else {
    if (out != Py_None && !fits(out, *x, column_bytes, op)) return {};
    result = out == Py_None ? fresh(0) : py::reinterpret_borrow<py::object>(out);
    outputs[0] = py::detail::array_proxy(result.ptr())->data;
  }
  Batch batch{.x = x->data, .dtype = *dtype, .rows = rows, .outputs = outputs, .out_dtype = *dtype};
  batch.routing = {.ids = routing.ids.data(), .weights = routing.weights.data(), .top_k = routing.top_k};
  batch.callable = Lines(&self, &self + 1);
  batch.between_passes = check_signals;
  without_gil([&] { self.layer->run(batch); });
  return result;
}

PyObject* set_error(PyObject* type, const std::exception& error) {
  PyErr_SetString(type, error.what());
  return nullptr;
}

PyObject* call(PyObject* self, PyObject* args, PyObject* kwargs) {
  try {
    py::object result = call_directly(*reinterpret_cast<Callable*>(self), args, kwargs);
    if (result) return result.release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc& error) {
    return set_error(PyExc_MemoryError, error);
  } catch (const std::invalid_argument& error) {
    return set_error(PyExc_ValueError, error);
  } catch (const std::exception& error) {
    return set_error(PyExc_OSError, error);
  }
  PyObject* method = PyObject_GetAttrString(self, "_call");
  PyObject* result = method ? PyObject_Call(method, args, kwargs) : nullptr;
  Py_XDECREF(method);
  return result;
}

PyObject* create(PyTypeObject* type, PyObject*, PyObject*) {
  PyObject* self = type->tp_alloc(type, 0);
  if (self) new (&reinterpret_cast<Callable*>(self)->layer) std::shared_ptr<Layer>();
  return self;
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  reinterpret_cast<Callable*>(self)->layer.~shared_ptr();
  type->tp_free(self);
  Py_DECREF(type);
}

}  // namespace

void add_callable(py::module_& module) {
  float_descriptors();  // it imports, which must not happen under a static's guard in a call
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                                {Py_tp_call, reinterpret_cast<void*>(call)},
                                {0, nullptr}};
  static PyType_Spec spec = {.name = "intelgemm._core.Callable",
                             .basicsize = sizeof(Callable),
                             .itemsize = 0,
                             .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                             .slots = slots};
  const auto type = py::reinterpret_steal<py::object>(PyType_FromSpec(&spec));
  if (!type) throw py::error_already_set();
  module.attr("Callable") = type;
  auto bind = [type = py::handle(type)](py::handle object, LayerPtr layer, bool returns_tuple) {
    auto* self = reinterpret_cast<Callable*>(object.ptr());
    // A call may be running on the first layer, without the GIL.
    if (!py::isinstance(object, type) || self->layer)
      throw py::type_error("a layer can be initialized only once");
    self->returns_tuple = returns_tuple;
    self->takes_routing = layer->op().takes_routing();
    self->layer = std::move(layer);
  };
  module.def("bind", bind, "target"_a, "layer"_a, "returns_tuple"_a);
}

}  // namespace intelgemm
