// A refused argument. The core only detects it: kilnjit.refusals words the message.
#pragma once

#include "untraced.h"

namespace kilnjit {

struct Refusal {
  const char* reason;
  Ref detail;
  int index = -1;  // The parameter's, once known.
};

// Without a detail, the pending Python exception serves as one.
[[noreturn, gnu::cold]] inline void refuse(const char* reason, Ref detail = {}, int index = -1) {
  throw Refusal{reason, detail ? std::move(detail) : take_exception(), index};
}

// `who` is a signature or a name.
[[noreturn, gnu::cold]] inline void raise_refusal(PyObject* who, const Refusal& refusal, PyObject* value) {
  const Untraced untraced;
  raise(own(PyObject_CallFunction(imported("kilnjit.refusals", "argument_error").get(), "OsiOO", who, refusal.reason,
                                  refusal.index, value ? value : Py_None, refusal.detail.get())));
}

}  // namespace kilnjit
