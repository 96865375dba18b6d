// The parts of the module that have files of their own.
#pragma once

#include <pybind11/pybind11.h>

namespace intelgemm {

template <class Kind, class... Base>
using Shared = pybind11::class_<Kind, Base..., std::shared_ptr<Kind>>;

// `Callable`, the base class of the Python layers, and `bind(callable, layer, returns_tuple)`. Its __call__
// is C, because a small layer's whole call is shorter than a trip through Python and pybind11's dispatcher.
void add_callable(pybind11::module_& module);
// Formats, the quantizers of weights, and packed matrices.
void add_matrix(pybind11::module_& module);
// The table behind intelgemm.h, which Numba uses too.
void add_c_interface(pybind11::module_& module);
// The network, its steps and its cache.
void add_decoder(pybind11::module_& module);
// The roofline's probe and the baseline.
void add_measuring(pybind11::module_& module);

}  // namespace intelgemm
