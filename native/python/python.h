// Wraps the CPython API with owned references and C++ exceptions.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <cxxabi.h>
#include <structmember.h>
#include <unistd.h>

#include <new>
#include <utility>
#include <vector>

#include "core/device_table.h"
#include "core/errors.h"
#include "python/modules.h"

namespace kilnjit {

// Thrown after a Python exception has been set. `guarded` catches it and returns null to Python.
struct PythonError {};

inline PyObject* checked(PyObject* result) {
  if (!result) throw PythonError{};
  return result;
}

class Ref {
 public:
  Ref() = default;
  explicit Ref(PyObject* owned) : object_(owned) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  static Ref borrow(PyObject* object) { return Ref(Py_XNewRef(object)); }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  PyObject* object_ = nullptr;
};

inline Ref own(PyObject* result) { return Ref(checked(result)); }
inline PyObject* intern(const char* text) { return checked(PyUnicode_InternFromString(text)); }

// Returns the position of a keyword among interned names, or N if it is not one of them.
template <size_t N>
size_t index_of(PyObject* keyword, PyObject* const (&names)[N]) {
  // Keywords written in Python source are interned too, so comparing pointers usually suffices.
  for (size_t i = 0; i < N; ++i) {
    if (keyword == names[i]) return i;
  }
  if (!PyUnicode_CHECK_INTERNED(keyword)) [[unlikely]] {
    for (size_t i = 0; i < N; ++i) {
      if (PyUnicode_Compare(keyword, names[i]) == 0) return i;
    }
  }
  return N;
}

// Like index_of, but the `count` names need not be interned and may be None. `name_at(i)` returns the i-th name.
template <class NameAt>
size_t position_of(PyObject* keyword, size_t count, NameAt name_at) {
  for (size_t i = 0; i < count; ++i) {
    if (name_at(i) == keyword) return i;
  }
  for (size_t i = 0; i < count; ++i) {
    if (name_at(i) != Py_None && PyUnicode_Compare(name_at(i), keyword) == 0) return i;
  }
  return count;
}

inline Ref optional_attribute(PyObject* object, PyObject* name) {
  Ref value(PyObject_GetAttr(object, name));
  if (!value) {
    if (!PyErr_ExceptionMatches(PyExc_AttributeError)) throw PythonError{};
    PyErr_Clear();
  }
  return value;
}

// Imports `module` and returns its attribute `name`. This is slow, so it is meant for first calls and failures.
inline Ref imported(Module module, const char* name) {
  return own(PyObject_GetAttrString(own(PyImport_ImportModule(module.name)).get(), name));
}

// Turns off torch.compile's Dynamo in this thread for a scope. Inside a torch.compile'd function, Dynamo would
// otherwise trace every new Python frame, even kilnjit's. Like torch.compiler.disable, but does not import Dynamo.
class Untraced {
 public:
  Untraced() {
    static PyObject* module_name = intern("torch._C._dynamo.eval_frame");
    static PyObject* function_name = intern("set_eval_frame");
    PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), module_name);
    if (module) set_eval_frame_ = optional_attribute(module, function_name);
    if (set_eval_frame_) previous_ = own(PyObject_CallOneArg(set_eval_frame_.get(), Py_None));
  }
  Untraced(const Untraced&) = delete;
  ~Untraced() {
    if (!previous_ || previous_.get() == Py_None) return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallOneArg(set_eval_frame_.get(), previous_.get()));
    PyErr_Restore(type, value, traceback);
  }

 private:
  Ref set_eval_frame_;
  Ref previous_;  // Dynamo's previous frame callback.
};

template <class... Values>
[[gnu::cold, gnu::noinline]] Ref call_imported(Module module, const char* name, const char* format = "",
                                               Values... values) {
  const Untraced untraced;
  return own(PyObject_CallFunction(imported(module, name).get(), format, values...));
}

[[noreturn]] void raise(const Ref& exception);

// Re-raises the pending exception. For a kilnjit error, the traceback is trimmed to end at the user's line.
[[noreturn, gnu::cold]] void raise_without_frames();

// Raises the exception class named `error` from kilnjit.errors. `format` is as for PyUnicode_FromFormat.
template <class... Values>
[[noreturn]] void fail(const char* error, const char* format, Values... values) {
  PyErr_Clear();
  PyErr_Format(imported(modules::kErrors, error).get(), format, values...);
  throw PythonError{};
}

// Clears the pending exception and returns it, or returns None if there is none. For KeyboardInterrupt or SystemExit,
// leaves the exception pending and throws PythonError.
Ref take_exception();

inline Ref attribute(PyObject* object, const char* name) { return own(PyObject_GetAttrString(object, name)); }

inline void* as_address(PyObject* integer) {
  void* address = PyLong_AsVoidPtr(integer);
  if (!address && PyErr_Occurred()) throw PythonError{};
  return address;
}

inline long long as_integer(PyObject* integer) {
  const long long number = PyLong_AsLongLong(integer);
  if (number == -1 && PyErr_Occurred()) throw PythonError{};
  return number;
}

// Returns the string's UTF-8 text, which the string owns.
inline const char* as_text(PyObject* string) {
  const char* text = PyUnicode_AsUTF8(string);
  if (!text) throw PythonError{};
  return text;
}

inline bool is_true(PyObject* object) {
  const int truth = PyObject_IsTrue(object);
  if (truth < 0) throw PythonError{};
  return truth == 1;
}

inline bool is_container(PyObject* value) { return PyDict_Check(value) || PyTuple_Check(value) || PyList_Check(value); }

std::vector<Ref> items_of(PyObject* iterable);

inline void append(PyObject* list, PyObject* item) {
  if (PyList_Append(list, item) < 0) throw PythonError{};
}

inline Ref list_of(PyObject* const* items, size_t count) {
  Ref list = own(PyList_New(0));
  for (size_t i = 0; i < count; ++i) append(list.get(), items[i] ? items[i] : Py_None);
  return list;
}

inline void set_item(const Ref& dict, const char* key, const Ref& value) {
  if (PyDict_SetItemString(dict.get(), key, value.get()) < 0) throw PythonError{};
}

template <class Number>
Ref tuple_of(const Number* numbers, int count, int64_t scale = 1) {
  Ref tuple = own(PyTuple_New(count));
  for (int i = 0; i < count; ++i) {
    PyTuple_SET_ITEM(tuple.get(), i, checked(PyLong_FromLongLong(static_cast<int64_t>(numbers[i]) * scale)));
  }
  return tuple;
}

// In a vectorcall, `keyword_names` is a tuple, or null if there are no keywords.
inline size_t keyword_count(PyObject* keyword_names) { return keyword_names ? PyTuple_GET_SIZE(keyword_names) : 0; }

inline void add_keywords(const Ref& dict, PyObject* names, PyObject* const* values) {
  for (size_t i = 0; i < keyword_count(names); ++i) {
    if (PyDict_SetItem(dict.get(), PyTuple_GET_ITEM(names, i), values[i]) < 0) throw PythonError{};
  }
}

// These set the Python exception that corresponds to a device error, and return null.
[[gnu::cold]] PyObject* set_error(const DeviceError& error);
[[gnu::cold]] PyObject* set_error(const DeviceUnavailable& error);

// Runs `body`, and turns a C++ exception into a Python exception and a null result. Wraps every function Python calls.
template <class Body>
PyObject* guarded(Body&& body) {
  try {
    return body();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const DeviceError& error) {
    return set_error(error);
  } catch (const DeviceUnavailable& error) {
    return set_error(error);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

// Runs `body`, which may take the GIL. Before 3.14, Python calls pthread_exit in a daemon thread that takes the GIL
// after shutdown. Unwinding the stack would run destructors without the GIL, so catch the unwinding and sleep for ever.
template <class Body>
auto parking_at_exit(Body&& body) {
  try {
    return body();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

// Runs `body`, a possibly long call into kilnjit's Python code such as a build, and returns its result.
template <class Body>
Ref run_python(Body&& body) {
  Ref result(parking_at_exit(body));
  if (!result) raise_without_frames();
  return result;
}

inline void take_gil(PyThreadState* thread) {
  parking_at_exit([&] { PyEval_RestoreThread(thread); });
}

class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { take_gil(thread_); }

 private:
  PyThreadState* thread_;
};

}  // namespace kilnjit
