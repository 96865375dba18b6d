// The parts of the module that have files of their own.
//
// pybind11 costs seconds for each file that includes it, so setup.py compiles this folder as two units. Names
// in anonymous namespaces must therefore differ between files. Only the `hot_bindings` of flags.json are
// fully optimized, so code that must be fast belongs in a source file of its own folder.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

namespace intelgemm {

// A class whose objects are held by shared_ptr.
template <class Kind, class... Base>
using Shared = pybind11::class_<Kind, Base..., std::shared_ptr<Kind>>;

// `Layer`, whose `run` takes addresses, and the op `Linear`.
void add_layer(pybind11::module_& module);
// `Callable`, the base class of the Python layers, and `bind(callable, layer, returns_tuple)`. Its __call__
// is C, because a small layer's whole call is shorter than a trip through Python and pybind11's dispatcher.
void add_callable(pybind11::module_& module);
// Formats, the quantizers of weights, and packed matrices.
void add_matrix(pybind11::module_& module);
// Stored matrices, and their way into packed ones.
void add_loading(pybind11::module_& module);
// The table behind intelgemm.h, which Numba uses too.
void add_c_interface(pybind11::module_& module);
// The network, its steps and its cache.
void add_decoder(pybind11::module_& module);
// The loop in which a drafter guesses.
void add_guessing(pybind11::module_& module);
// The roofline's probe and the baseline.
void add_measuring(pybind11::module_& module);

}  // namespace intelgemm
