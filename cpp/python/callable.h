// The base class of the Python layers. Its __call__ is C, because a small layer's whole call is
// shorter than a trip through Python and pybind11's dispatcher.
#pragma once

#include <pybind11/pybind11.h>

namespace intelgemm {

// Adds the type `Callable`, and `bind(callable, layer, returns_tuple, takes_routing)`.
void add_callable(pybind11::module_& module);

}  // namespace intelgemm
