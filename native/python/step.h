// Defines kilnjit.Step, which bind() returns. A step is a checked and packed call that can run many times.
#pragma once

#include "python/call.h"
#include "python/chores.h"

namespace kilnjit {

// `callable` owns the plan. The other parameters are those of a vectorcall.
PyObject* make_step(PyObject* callable, PythonPlan& plan, PyObject* const* args, size_t count, PyObject* keyword_names);

// Makes the step of an operator do its chores at each run.
void add_chores(PyObject* step, Chores chores);

// Returns the step of an operator whose arrays are empty. It calls nothing, and only returns the outputs.
PyObject* make_idle_step(Chores chores);

// Returns the call that a step makes, and raises an error for any other object.
Call& call_of(PyObject* step);

// While calls are being captured, this is the function that is given each call as a step. Otherwise it is null.
extern PyObject* call_observer;

// Hands a step to the observer, which runs it.
PyObject* run_observed(PyObject* step);

void add_step(PyObject* module);

}  // namespace kilnjit
