#include "binary.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <sys/stat.h>

#include <algorithm>
#include <cfenv>
#include <cstdlib>
#include <cstring>
#include <memory>

namespace kilnjit {
namespace {

// inputs.py repeats this layout.
struct Stamp {
  uint64_t device, inode;
  int64_t size, modified, changed;
};

int64_t nanoseconds(timespec time) { return static_cast<int64_t>(time.tv_sec * 1000000000ull + time.tv_nsec); }

Stamp stamp_of(const char* path) {
  struct stat status;
  if (stat(path, &status) != 0) return {};
  return {status.st_dev, status.st_ino, status.st_size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
}

PyObject* stamps(PyObject*, PyObject* argument) {
  char* paths;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(argument, &paths, &size) < 0) return nullptr;
  const Py_ssize_t count = size ? std::count(paths, paths + size, '\0') + 1 : 0;
  PyObject* result = PyBytes_FromStringAndSize(nullptr, count * static_cast<Py_ssize_t>(sizeof(Stamp)));
  if (!result) return nullptr;
  char* out = PyBytes_AS_STRING(result);
  Py_BEGIN_ALLOW_THREADS for (Py_ssize_t i = 0; i < count; ++i, paths += std::strlen(paths) + 1) {
    const Stamp stamp = stamp_of(paths);
    std::memcpy(out + i * sizeof stamp, &stamp, sizeof stamp);
  }
  Py_END_ALLOW_THREADS return result;
}

PyObject* demangled(PyObject*, PyObject* argument) {
  return guarded([&]() -> PyObject* {
    const char* name = PyUnicode_AsUTF8(argument);
    if (!name) return nullptr;
    // Without the prefix, a C function called `f` would come back as `float`.
    return std::strncmp(name, "_Z", 2) ? Py_NewRef(argument) : PyUnicode_FromString(demangle(name).c_str());
  });
}

PyObject* open_library(PyObject*, PyObject* args) {
  const char* path;
  if (!PyArg_ParseTuple(args, "y", &path)) return nullptr;
  // A library linked with -ffast-math makes the whole thread flush denormals as it loads.
  std::fenv_t environment;
  std::fegetenv(&environment);
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  std::fesetenv(&environment);
  return library ? PyLong_FromVoidPtr(library) : PyErr_Format(PyExc_OSError, "%s", dlerror());
}

PyObject* read_pointer(PyObject*, PyObject* args) {
  unsigned long long library;
  const char* name;
  if (!PyArg_ParseTuple(args, "Ks", &library, &name)) return nullptr;
  auto* variable = static_cast<void**>(dlsym(reinterpret_cast<void*>(library), name));
  return PyLong_FromVoidPtr(variable ? *variable : nullptr);
}

PyMethodDef functions[] = {
    {"open_library", open_library, METH_VARARGS, "Load a shared library for good, and return its handle."},
    {"read_pointer", read_pointer, METH_VARARGS, "The value of a library's pointer variable, or 0."},
    {"stamps", stamps, METH_O, "The device, inode, size and times of each NUL-separated path; zeros if it is absent."},
    {"demangle", demangled, METH_O, "The C++ spelling of a symbol."},
    {}};

}  // namespace

std::string demangle(const char* name) {
  int status;
  const std::unique_ptr<char, void (*)(void*)> text(abi::__cxa_demangle(name, nullptr, nullptr, &status), std::free);
  return text ? text.get() : name;
}

void add_binary_functions(PyObject* module) {
  if (PyModule_AddFunctions(module, functions) < 0) throw PythonError{};
}

}  // namespace kilnjit
