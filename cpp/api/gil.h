// Releases the GIL around long work.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <exception>

namespace intelgemm {

// Python ends a daemon thread that asks for the GIL during shutdown, by unwinding it. That would
// abort in a guard's destructor, or drop references without the GIL, so the thread parks instead.
inline void take_gil(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    for (;;) pause();
  }
}

// Runs `body` with the GIL released.
template <class Body>
void without_gil(Body&& body) {
  std::exception_ptr failure;
  PyThreadState* state = PyEval_SaveThread();
  try {
    body();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  take_gil(state);
  if (failure) std::rethrow_exception(failure);
}

// For long work within `without_gil`. Throws what a signal's handler raises, such as KeyboardInterrupt.
inline void check_signals() {
  take_gil(PyGILState_GetThisThreadState());
  std::exception_ptr raised;
  if (PyErr_CheckSignals() != 0) raised = std::make_exception_ptr(pybind11::error_already_set());
  PyEval_SaveThread();
  if (raised) std::rethrow_exception(raised);
}

}  // namespace intelgemm
