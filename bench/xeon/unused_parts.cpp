// The parts of the extension that a token does not need, left out to shorten the build.
#include "api/parts.h"

namespace intelgemm {

void add_measuring(pybind11::module_&) {}
void add_c_interface(pybind11::module_& module) { module.attr("Handle") = 0; }

}  // namespace intelgemm
