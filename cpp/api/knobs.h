// From the planner's knobs, which are a Python object, to ours.
#pragma once

#include <pybind11/stl.h>

#include <string>
#include <type_traits>
#include <vector>

#include "api/arrays.h"
#include "runtime/cpu.h"
#include "schedule/knobs.h"

namespace intelgemm {

// Turns a Between into a range, and an array into a tuple.
template <class Values>
py::object as_python(const Values& values) {
  if constexpr (std::is_same_v<Values, Between>) {
    return py::handle(reinterpret_cast<PyObject*>(&PyRange_Type))(values.lowest, values.highest + 1);
  } else {
    return py::tuple(py::cast(std::vector(std::begin(values), std::end(values))));
  }
}

// The values that each knob but `isa` may have.
inline py::dict knob_values() {
  py::dict values;
  Knobs unused;
  for_each_knob(unused,
                [&](const char* name, auto&, const auto& allowed) { values[name] = as_python(allowed); });
  return values;
}

inline Hint hint_named(py::handle name) {
  return Hint(as_python(kHintNames).attr("index")(name).cast<int>());
}

// Reads and checks the knobs, which may come from a file. It sets no kernels, since a plan may be for another
// CPU.
inline Knobs knobs_from(py::handle source) {
  Knobs knobs{};
  for_each_knob(knobs, [&](const char* name, auto& knob, const auto& allowed) {
    using Knob = std::decay_t<decltype(knob)>;
    const py::object value = source.attr(name);
    if (!as_python(allowed).contains(value)) throw py::value_error(std::string(name) + " is out of range");
    if constexpr (std::is_same_v<Knob, Hint>) {
      knob = hint_named(value);
    } else {
      knob = value.cast<Knob>();
    }
  });
  return knobs;
}

}  // namespace intelgemm
