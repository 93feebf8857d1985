#include "python/system.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <linux/memfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cfenv>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <vector>

#include "core/host_function.h"

namespace kilnjit {
namespace {

// inputs.py repeats this layout.
struct Stamp {
  uint64_t device, inode;
  int64_t size, modified, changed;
};

int64_t nanoseconds(timespec time) { return static_cast<int64_t>(time.tv_sec * 1000000000ull + time.tv_nsec); }

Stamp stamp_of(int folder, const char* path) {
  struct stat status;
  if (fstatat(folder, path, &status, 0) != 0) return {};
  return {status.st_dev, status.st_ino, status.st_size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
}

// Up to and with the last slash. Empty if no name follows it.
std::string_view folder_of(std::string_view path) {
  return path.substr(0, path.ends_with('/') ? 0 : path.rfind('/') + 1);
}

// Most of a stat is the walk to the file's folder, so neighbours in one folder share that.
void stamp_all(const std::vector<std::string_view>& paths, char* out) {
  for (size_t at = 0, end; at < paths.size();) {
    const std::string_view folder = folder_of(paths[at]);
    for (end = at + 1; end < paths.size() && folder_of(paths[end]) == folder;) ++end;
    char name[PATH_MAX];
    int opened = -1;
    if (end - at > 3 && folder.size() < sizeof name) {
      name[folder.copy(name, sizeof name)] = '\0';
      opened = open(name, O_PATH | O_DIRECTORY | O_CLOEXEC);
    }
    for (; at < end; ++at) {
      const char* path = paths[at].data();
      const Stamp stamp = opened < 0 ? stamp_of(AT_FDCWD, path) : stamp_of(opened, path + folder.size());
      std::memcpy(out + at * sizeof stamp, &stamp, sizeof stamp);
    }
    if (opened >= 0) close(opened);
  }
}

PyObject* stamps(PyObject*, PyObject* argument) {
  return guarded([&] {
    char* text;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(argument, &text, &size) < 0) throw PythonError{};
    std::vector<std::string_view> paths;
    for (const char* path = text; size && path <= text + size; path += paths.back().size() + 1)
      paths.emplace_back(path);
    PyObject* result =
        checked(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(paths.size() * sizeof(Stamp))));
    const WithoutGil without_gil;
    stamp_all(paths, PyBytes_AS_STRING(result));
    return result;
  });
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

PyObject* symbol_address(PyObject*, PyObject* args) {
  unsigned long long library;
  const char* name;
  if (!PyArg_ParseTuple(args, "Ks", &library, &name)) return nullptr;
  return PyLong_FromVoidPtr(dlsym(reinterpret_cast<void*>(library), name));
}

PyObject* read_pointer(PyObject* module, PyObject* args) {
  return guarded([&] {
    auto* variable = static_cast<void**>(as_address(own(symbol_address(module, args)).get()));
    return PyLong_FromVoidPtr(variable ? *variable : nullptr);
  });
}

PyObject* loaded_library(PyObject*, PyObject* args) {
  const char* name;
  if (!PyArg_ParseTuple(args, "y", &name)) return nullptr;
  void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
  const link_map* map = nullptr;
  if (!library || dlinfo(library, RTLD_DI_LINKMAP, &map) != 0) Py_RETURN_NONE;
  PyObject* found = Py_BuildValue("(NK)", PyUnicode_DecodeFSDefault(map->l_name), uint64_t{map->l_addr});
  dlclose(library);
  return found;
}

// Pythons that were built on an old glibc, such as conda-forge's, have no os.memfd_create.
PyObject* memory_file(PyObject*, PyObject* args) {
  const char* name;
  if (!PyArg_ParseTuple(args, "s", &name)) return nullptr;
  const long descriptor = syscall(SYS_memfd_create, name, MFD_CLOEXEC);
  return descriptor < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(descriptor);
}

PyMethodDef functions[] = {
    {"open_library", open_library, METH_VARARGS, "Load a shared library for good, and return its handle."},
    {"symbol_address", symbol_address, METH_VARARGS, "The address of a symbol in a library or in what it links, or 0."},
    {"loaded_library", loaded_library, METH_VARARGS,
     "The path and base address of the loaded library that answers to this name, or None."},
    {"memory_file", memory_file, METH_VARARGS, "The descriptor of a new file that lives in memory."},
    {"read_pointer", read_pointer, METH_VARARGS, "The value of a library's pointer variable, or 0."},
    {"stamps", stamps, METH_O, "The device, inode, size and times of each NUL-separated path; zeros if it is absent."},
    {"demangle", demangled, METH_O, "The C++ spelling of a symbol."},
    {}};

}  // namespace

void add_system_functions(PyObject* module) { add_functions(module, functions); }

}  // namespace kilnjit
