// One call from Python, from its arguments and keywords to its result.
#pragma once

#include "python/arguments.h"
#include "python/launch.h"
#include "python/refusal.h"

namespace kilnjit {

struct Call {
  explicit Call(PythonPlan& called) : plan(called), arguments(called) {}

  // These take a vectorcall's arguments, and may refuse. A bound call is prepared once, and can then run many times.
  void prepare(PyObject* const* args, size_t count, PyObject* keyword_names);
  PyObject* run();

  // Runs `body`, and turns a Refusal from it into an ArgumentError.
  template <class Body>
  auto explaining_refusals(Body&& body) {
    try {
      return body();
    } catch (const Refusal& refusal) {
      raise_refusal(plan.signature.get(), refusal, arguments.value(refusal.index));
    }
  }

  PythonPlan& plan;
  LaunchKeywords keywords;
  Arguments arguments;
};

}  // namespace kilnjit
