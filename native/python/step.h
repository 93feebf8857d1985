// Defines kilnjit.Step, which bind() returns. A step is a checked and packed call that can run many times.
#pragma once

#include "python/plan.h"

namespace kilnjit {

// `callable` owns the plan. The other parameters are those of a vectorcall.
PyObject* make_step(PyObject* callable, PythonPlan& plan, PyObject* const* args, size_t count, PyObject* keyword_names);

// While calls are being captured, this is the function that is given each call as a step. Otherwise it is null.
extern PyObject* call_observer;

// Hands a step to the observer, which runs it.
PyObject* run_observed(PyObject* step);

void add_step(PyObject* module);

}  // namespace kilnjit
