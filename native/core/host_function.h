// Calls a host function whose arguments are already packed as C++ values.
#pragma once

#include <optional>
#include <string>

#include "core/plan.h"

namespace kilnjit {

// `result` must be large enough for the return value. If the function throws, returns a description of the exception.
std::optional<std::string> call_host_function(Thunk thunk, void** arguments, void* result);

// Returns the C++ spelling of a mangled name, or the name itself if it is not mangled.
std::string demangle(const char* name);

}  // namespace kilnjit
