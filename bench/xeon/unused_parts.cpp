// The parts of the extension that a token does not need, left out to shorten the build.
#include "api/parts.h"

namespace intelgemm {

void add_measuring(pybind11::module_&) {}
void add_c_interface(pybind11::module_& module) { module.attr("Handle") = 0; }

// Python looks these up as it is imported.
void add_loading(pybind11::module_& module) {
  for (const char* name : {"StoredTensor", "StoredMatrix", "Filling", "BlockType"})
    module.attr(name) = pybind11::type::of(pybind11::int_());
  module.attr("BLOCK_TYPES") = pybind11::dict();
  module.attr("LAYOUTS") = pybind11::make_tuple("rows");
  module.attr("STORED_TYPES") = pybind11::make_tuple("F8_E8M0");
  module.attr("CHECKED_ROWS") = 0;
}

}  // namespace intelgemm
