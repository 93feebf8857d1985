// Binds a function that takes torch's own types. The entry point takes no arguments, and returns a pybind11 wrapper.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

// kilnjit/torch/_stubs.py recognises such an entry point by this result type.
struct kilnjit_pybind_function;

#define KILNJIT_BIND_TORCH(id, ...)                                                                             \
  static kilnjit_pybind_function* kilnjit_wrap_##id() {                                                         \
    const pybind11::gil_scoped_acquire kj_lock;                                                                 \
    pybind11::cpp_function kj_function(torch::wrap_pybind_function(__VA_ARGS__), pybind11::name(#__VA_ARGS__)); \
    return reinterpret_cast<kilnjit_pybind_function*>(kj_function.release().ptr());                             \
  }                                                                                                             \
  KILNJIT_BIND(id, kilnjit_wrap_##id)
