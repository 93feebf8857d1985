// Turns a Refusal, the C++ exception for a bad argument, into an ArgumentError. The message is built in
// kilnjit/_call/refusals.py.
#pragma once

#include "core/errors.h"
#include "python/python.h"

namespace kilnjit {

// Throws a Refusal whose detail is a Python object, instead of numbers or text.
[[noreturn, gnu::cold]] void refuse_with_object(const char* reason, Ref detail);

// Throws a Refusal whose detail is the pending Python exception.
[[noreturn, gnu::cold]] void refuse_with_exception(const char* reason);

// Returns the refusal's detail as a Python object. One number becomes an int, and several become a tuple.
Ref detail_of(const Refusal& refusal);

// Raises the ArgumentError. `value` is the bad argument, or null. `callee` is a signature or a function's name, or None
// if `value` is an array that was given to Op.bind and is not itself passed to the C++ function.
[[noreturn, gnu::cold]] void raise_refusal(PyObject* callee, const Refusal& refusal, PyObject* value);

}  // namespace kilnjit
