// NumPy arrays, read through their C structs: bfloat16 ones refuse the buffer protocol.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "api/gil.h"
#include "base/sizes.h"

namespace intelgemm {

namespace py = pybind11;
using ArrayStruct = py::detail::PyArray_Proxy;
using NumPy = py::detail::npy_api;

using Int8s = py::array_t<int8_t, py::array::c_style>;
using Int16s = py::array_t<int16_t, py::array::c_style>;
using Floats = py::array_t<float, py::array::c_style>;

constexpr int kMaxDimensions = 64;

// NumPy's descriptors of the float types, in the order of Dtype. The references are never given up.
inline const std::vector<PyObject*>& float_descriptors() {
  static const std::vector<PyObject*> descriptors = [] {
    py::module_::import("ml_dtypes");  // which teaches NumPy the name bfloat16
    std::vector<PyObject*> all;
    for (const char* name : kDtypeNames) all.push_back(py::dtype(name).release().ptr());
    return all;
  }();
  return descriptors;
}

// A plain, contiguous ndarray, or null.
inline ArrayStruct* as_dense(PyObject* object) {
  if (Py_TYPE(object) != NumPy::get().PyArray_Type_) return nullptr;
  ArrayStruct* array = py::detail::array_proxy(object);
  return array->nd > 0 && (array->flags & NumPy::NPY_ARRAY_C_CONTIGUOUS_) ? array : nullptr;
}

inline std::optional<Dtype> dtype_of(const ArrayStruct& array) {
  for (size_t index = 0; index < std::size(kDtypeNames); ++index)
    if (array.descr == float_descriptors()[index]) return Dtype(index);
  return std::nullopt;
}

// A new array like x, but `width` wide. A large one starts on a cache line, so that its stores can bypass the
// cache.
inline py::object new_output(const ArrayStruct& x, int64_t width, int64_t bytes) {
  constexpr int64_t kLarge = 256 << 10;
  Py_intptr_t shape[kMaxDimensions];
  std::copy_n(x.dimensions, x.nd, shape);
  shape[x.nd - 1] = width;
  py::object owner;
  char* data = nullptr;
  if (bytes >= kLarge) {
    owner = py::array_t<uint8_t>(bytes + kLine);
    data = py::detail::array_proxy(owner.ptr())->data;
    data += -uintptr_t(data) % kLine;
  }
  const NumPy& numpy = NumPy::get();
  Py_INCREF(x.descr);
  auto out = py::reinterpret_steal<py::object>(
      numpy.PyArray_NewFromDescr_(numpy.PyArray_Type_, x.descr, x.nd, shape, nullptr, data,
                                  data ? NumPy::NPY_ARRAY_WRITEABLE_ : 0, nullptr));
  if (!out) throw py::error_already_set();
  if (owner) {
    const int status = numpy.PyArray_SetBaseObject_(out.ptr(), owner.release().ptr());
    if (status != 0) throw py::error_already_set();
  }
  return out;
}

}  // namespace intelgemm
