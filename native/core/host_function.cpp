#include "core/host_function.h"

#include <cxxabi.h>

#include <cstdlib>
#include <exception>
#include <memory>

namespace kilnjit {
namespace {

// Must be called from a catch block.
[[gnu::cold]] std::string describe_current_exception() {
  const std::type_info* type = abi::__cxa_current_exception_type();
  const std::string name = type ? demangle(type->name()) : "an exception";
  try {
    throw;
  } catch (const std::exception& error) {
    return name + ": " + error.what();
  } catch (const std::string& text) {
    return text;
  } catch (const char* text) {
    return text ? text : name;
  } catch (...) {
    return name;
  }
}

}  // namespace

std::optional<std::string> call_host_function(Thunk thunk, void** arguments, void* result) {
  try {
    thunk(arguments, result);
    return std::nullopt;
  } catch (const abi::__forced_unwind&) {
    // pthread_exit ends a thread by throwing this exception. Swallowing it would abort the process.
    throw;
  } catch (...) {
    return describe_current_exception();
  }
}

std::string demangle(const char* name) {
  int status;
  const std::unique_ptr<char, void (*)(void*)> text(abi::__cxa_demangle(name, nullptr, nullptr, &status), std::free);
  return text ? text.get() : name;
}

}  // namespace kilnjit
