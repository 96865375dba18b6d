#pragma once

#include <pybind11/pybind11.h>

namespace intelgemm {

// Adds the roofline probe and the baseline.
void add_measuring(pybind11::module_& module);

}  // namespace intelgemm
