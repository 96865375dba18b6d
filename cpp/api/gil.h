#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <exception>

namespace intelgemm {

// Runs `body` with the GIL released.
//
// Python ends a daemon thread that asks for the GIL during shutdown, by unwinding it. That would
// abort in a guard's destructor, or drop references without the GIL, so the thread parks instead.
template <class Body>
void without_gil(Body&& body) {
  std::exception_ptr failure;
  PyThreadState* state = PyEval_SaveThread();
  try {
    body();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    for (;;) pause();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace intelgemm
