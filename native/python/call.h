// Makes one call from Python: packs the arguments, reads the launch keywords, and runs the C++ function or kernel.
#pragma once

#include "python/arguments.h"
#include "python/launch.h"
#include "python/refusal.h"

namespace kilnjit {

// Thrown to retry a call. `description` is either a new plan (the rules for checking and packing the arguments), or a
// Python function that picks an overload. See Plan.refine in kilnjit/_call/plan.py.
struct Refined {
  Ref description;
};

struct Call {
  explicit Call(PythonPlan& called) : plan(called), arguments(called) {}

  // `prepare` packs a vectorcall's arguments, and `run` may then be called many times. Both may throw a Refusal.
  void prepare(PyObject* const* args, size_t count, PyObject* keyword_names);
  PyObject* run();

  // Asks Python for another plan that may accept the rejected argument, and throws Refined if there is one.
  void try_to_refine(const Refusal& refusal);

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
