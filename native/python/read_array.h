// Reads a Python object as an Array.
#pragma once

#include "core/array.h"
#include "python/exporter.h"

namespace kilnjit {

// The leading members of PyArray_Descr, which are the same in NumPy 1 and 2.
struct NumpyDescr {
  PyObject header;
  PyTypeObject* scalar_type;
  char kind, letter, byteorder, unused;
  int type_number;
};

struct Element {
  Dtype dtype;
  int size;
};

// Returns the element type of a NumPy dtype object. CuPy uses the same dtype objects.
Element element_of(NumpyDescr* descr);

// The leading members of PyArrayObject, which are the same in NumPy 1 and 2.
struct NumpyArray {
  PyObject header;
  char* data;
  int ndim;
  int64_t* shape;
  int64_t* strides;
  PyObject* base;
  NumpyDescr* descr;
  int flags;
};

// The object must be a NumPy array: exporter_of(object) is Exporter::numpy.
inline const NumpyArray& numpy_array_in(PyObject* object) { return *reinterpret_cast<NumpyArray*>(object); }

// Keeps an Array's memory, shape and strides alive. It has no constructor, so that an unused Hold costs nothing.
struct Hold {
  PyObject* owner;
  Py_buffer buffer;

  void reset() {
    owner = nullptr;
    buffer.obj = nullptr;
  }
  void release() {
    Py_CLEAR(owner);
    if (buffer.obj) PyBuffer_Release(&buffer);
  }
};

struct ScopedHold : Hold {
  ScopedHold() { reset(); }
  ScopedHold(const ScopedHold&) = delete;
  ~ScopedHold() { release(); }
};

// Returns false if the object is not an array. Throws a Refusal for an unreadable array. Call hold.reset() first.
bool read_array(PyObject* object, Exporter exporter, Array& array, Hold& hold);

// Like read_array, but returns false for an unreadable array. Packing the call's arguments reports the error later.
inline bool try_read_array(PyObject* object, Exporter exporter, Array& array, Hold& hold) {
  try {
    return read_array(object, exporter, array, hold);
  } catch (const Refusal&) {
    return false;
  }
}

void read_numpy(PyObject* object, Array& array);

// Returns the element type of a writable, contiguous NumPy array of a built-in dtype. For other arrays, `size` is 0.
Element plain_numpy_element(const NumpyArray& source);

// Says whether NumPy's array object is laid out as read_array expects. `probe` is an array of a built-in dtype.
bool test_numpy_layout(PyObject* probe);

// Makes `stream` wait until the array `object` is ready. `framework` must be Framework::dlpack, or
// Framework::interface for an object with __cuda_array_interface__.
void order_before(PyObject* object, Framework framework, void* stream);

// Returns the object to keep alive so that the array's address stays valid after the call.
Ref memory_owner(PyObject* object);

}  // namespace kilnjit
