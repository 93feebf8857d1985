// Defines kilnjit.Step, which bind() returns. A step is a checked and packed call that can run many times.
#pragma once

#include "python/call.h"
#include "python/staging.h"

namespace kilnjit {

// Binds a call and returns the step. `callable` owns `plan`. The other parameters are as in a vectorcall.
PyObject* make_step(PyObject* callable, PythonPlan& plan, PyObject* const* args, size_t count, PyObject* keyword_names);

// Makes each run of the step do a kj.op's extra work: copying arrays to and from contiguous buffers, and zeroing.
void add_staging(PyObject* step, Staging staging);

// Tells a step which template instance of a kj.op it calls. `rules` is a Variant of kilnjit/_op/rules.py.
void set_variant(PyObject* step, PyObject* rules);

// Makes a step raise an error if an array has moved since bind() by a distance that is not a multiple of `bytes`.
void keep_alignment(PyObject* step, uintptr_t bytes);

// Returns a step for a kj.op call whose arrays are empty. The step calls nothing, and only returns the outputs.
PyObject* make_idle_step(Staging staging);

// Returns the step's call. Raises an error if `step` is not a step, or makes no call.
Call& call_of(PyObject* step);

// The Python function that receives each call as a step while kilnjit.capture or call checking is on. Otherwise null.
extern PyObject* call_observer;

// Hands a step to the observer, which runs it.
PyObject* run_observed(PyObject* step);

}  // namespace kilnjit
