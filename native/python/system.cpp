// Provides the operations on files, libraries and symbols that Python lacks, or that are too slow in Python.
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <linux/memfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cfenv>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "core/host_function.h"
#include "python/module_parts.h"

namespace kilnjit {
namespace {

// Opening a folder for fstatat pays off only if at least this many consecutive paths are in the folder.
constexpr size_t kMinPathsToOpenFolder = 4;

// Keep this layout in sync with STAMP in kilnjit/_system/file_state.py.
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

// Returns the path up to and including its last slash. The result is empty if the path ends with a slash or has none.
std::string_view folder_of(std::string_view path) {
  const size_t slash = path.rfind('/');
  if (slash == std::string_view::npos || path.ends_with('/')) return {};
  return path.substr(0, slash + 1);
}

int open_folder(std::string_view folder) { return open(std::string(folder).c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC); }

// Writes each path's Stamp to `out`. Most of a stat's time goes to resolving the folder, so consecutive paths in one
// folder share one open descriptor for that folder.
void stamp_all(const std::vector<std::string_view>& paths, char* out) {
  size_t first = 0;
  while (first < paths.size()) {
    const std::string_view folder = folder_of(paths[first]);
    size_t end = first + 1;
    while (end < paths.size() && folder_of(paths[end]) == folder) ++end;

    const int opened = end - first >= kMinPathsToOpenFolder ? open_folder(folder) : -1;
    for (size_t index = first; index < end; ++index) {
      const char* path = paths[index].data();
      const Stamp stamp = opened < 0 ? stamp_of(AT_FDCWD, path) : stamp_of(opened, path + folder.size());
      std::memcpy(out + index * sizeof stamp, &stamp, sizeof stamp);
    }
    if (opened >= 0) close(opened);
    first = end;
  }
}

// Splits the text at each NUL. `text[size]` must also be a NUL, as it is in a bytes object.
std::vector<std::string_view> split_paths(const char* text, Py_ssize_t size) {
  std::vector<std::string_view> paths;
  if (size == 0) return paths;
  const char* next = text;
  while (next <= text + size) {
    paths.emplace_back(next);
    next += paths.back().size() + 1;
  }
  return paths;
}

PyObject* stamps(PyObject*, PyObject* argument) {
  return guarded([&] {
    char* text;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(argument, &text, &size) < 0) throw PythonError{};
    const std::vector<std::string_view> paths = split_paths(text, size);
    const auto result_size = static_cast<Py_ssize_t>(paths.size() * sizeof(Stamp));
    PyObject* result = checked(PyBytes_FromStringAndSize(nullptr, result_size));
    const WithoutGil without_gil;
    stamp_all(paths, PyBytes_AS_STRING(result));
    return result;
  });
}

PyObject* demangled(PyObject*, PyObject* argument) {
  return guarded([&] {
    const char* name = as_text(argument);
    // The demangler also reads type names, so it would turn a C function called `f` into `float`.
    const bool is_mangled = std::strncmp(name, "_Z", 2) == 0;
    if (!is_mangled) return Py_NewRef(argument);
    return PyUnicode_FromString(demangle(name).c_str());
  });
}

PyObject* open_library(PyObject*, PyObject* args) {
  const char* path;
  if (!PyArg_ParseTuple(args, "y", &path)) return nullptr;
  // Loading a library linked with -ffast-math makes the thread flush denormals, so restore the floating-point settings.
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
    const Ref address = own(symbol_address(module, args));
    auto* variable = static_cast<void**>(as_address(address.get()));
    return PyLong_FromVoidPtr(variable ? *variable : nullptr);
  });
}

PyObject* library_base(PyObject*, PyObject* handle) {
  return guarded([&] {
    const link_map* map = nullptr;
    if (dlinfo(as_address(handle), RTLD_DI_LINKMAP, &map) != 0) return PyErr_Format(PyExc_OSError, "%s", dlerror());
    return PyLong_FromUnsignedLongLong(map->l_addr);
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

}  // namespace

PyMethodDef system_functions[] = {
    {"open_library", open_library, METH_VARARGS,
     "Load a shared library, which is never unloaded, and return its handle."},
    {"symbol_address", symbol_address, METH_VARARGS,
     "Return the address of a symbol in a library or its dependencies, or 0."},
    {"library_base", library_base, METH_O, "Return a library's load address, which its ELF symbols are relative to."},
    {"loaded_library", loaded_library, METH_VARARGS,
     "Return the path and base address of the loaded library that has this name, or None."},
    {"memory_file", memory_file, METH_VARARGS, "Create a file that lives in memory, and return its descriptor."},
    {"read_pointer", read_pointer, METH_VARARGS, "Return the value of a library's pointer variable, or 0."},
    {"stamps", stamps, METH_O,
     "Return the packed device, inode, size, mtime and ctime of each NUL-separated path. A missing file gives zeros."},
    {"demangle", demangled, METH_O, "Return the C++ spelling of a symbol."},
    {}};

}  // namespace kilnjit
