// One description of an array, whichever library made it.
#pragma once

#include "dtype.h"
#include "exporter.h"

namespace kilnjit {

enum class Memory : uint8_t { host, device, managed, npu, foreign };

// Who made a device array. torch and CuPy have a current stream, which a call follows. JAX waits until its array is
// ready, and never changes it. The others, known by DLPack or by __cuda_array_interface__, are asked at each call.
enum class Framework : uint8_t { none, torch, cupy, jax, dlpack, interface };

struct Array {
  char* data;
  const int64_t* shape;
  const int64_t* strides;  // Null if C-contiguous.
  int64_t itemsize;
  int64_t stride_unit;  // What `strides` holds for one element: 1, or the item size.
  int ndim;
  int device;
  Dtype dtype;
  Memory memory;
  Framework framework;
  bool readonly;

  int64_t count() const {
    int64_t total = 1;
    for (int axis = 0; axis < ndim; ++axis) total *= shape[axis];
    return total;
  }

  // As in NumPy and torch, an axis of one element may have any stride. Empty arrays are the caller's case.
  bool contiguous() const {
    if (!strides) return true;
    int64_t expected = stride_unit;
    for (int axis = ndim; axis-- > 0; expected *= shape[axis])
      if (shape[axis] != 1 && strides[axis] != expected) return false;
    return true;
  }

  // Refuses strides that are not whole elements.
  void element_strides(int64_t* out) const;
};

// Keeps an array's memory and description valid. Trivial, so that a frame can leave unused ones untouched.
struct Hold {
  PyObject* owner;
  Py_buffer buffer;

  void reset() { owner = buffer.obj = nullptr; }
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

// False if the object is no array. `hold` must be reset. Refuses an array that cannot be read.
bool describe(PyObject* object, Exporter exporter, Array& array, Hold& hold);

// Whether NumPy's array object is laid out as describe() expects. `probe` is an array of a built-in dtype.
bool test_numpy_layout(PyObject* probe);

// Makes `stream` wait until a `dlpack` or `interface` array is ready.
void order_before(PyObject* object, Framework framework, void* stream);

// What must be referenced for the array's address to outlive the call.
Ref keepsake(PyObject* object);

}  // namespace kilnjit
