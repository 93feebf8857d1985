#include "python/cupy_array.h"

#include <algorithm>
#include <cstring>

#include "core/cuda/table.h"
#include "python/read_array.h"

namespace kilnjit {
namespace {

// The layout of std::vector<Py_ssize_t>.
struct Sizes {
  const int64_t* begin;
  const int64_t* end;
  const int64_t* capacity_end;
};

// The leading members of CuPy's MemoryPointer and _ndarray_base, as Cython lays them out.
struct MemoryPointer {
  PyObject header;
  void* methods;
  char* address;
  int device;
};
struct CupyArray {
  PyObject header;
  void* methods;
  PyObject* weak_references;
  int64_t size;
  Sizes shape;
  Sizes strides;  // In bytes.
  int flags[3];
  NumpyDescr* dtype;
  MemoryPointer* data;
};

PyTypeObject* readable_type = nullptr;
bool has_been_tested = false;

void read(const CupyArray& source, Array& array) {
  const Element element = element_of(source.dtype);
  array.data = source.data->address;
  array.shape = source.shape.begin;
  array.strides = source.strides.begin;
  array.itemsize = element.size;
  array.stride_unit = element.size;
  array.ndim = static_cast<int>(source.shape.end - source.shape.begin);
  array.dtype = element.dtype;
  array.readonly = false;
  const int device_type = cuda::is_managed_memory(array.data) ? dlpack::kCudaManaged : dlpack::kCuda;
  array.place_on(device_type, source.data->device, Framework::cupy);
}

bool is_attribute(PyObject* object, const char* name, const void* member) {
  const Ref value(PyObject_GetAttrString(object, name));
  if (!value) take_exception();
  return value && value.get() == member;
}

// Says whether `object`, read as a CupyArray, equals `expected`. The layout may be wrong, so this verifies the plain
// members before it dereferences any pointer.
bool matches(PyObject* object, const Array& expected) {
  if (static_cast<size_t>(Py_TYPE(object)->tp_basicsize) < sizeof(CupyArray)) return false;
  const auto& source = *reinterpret_cast<const CupyArray*>(object);
  if (source.size != expected.element_count()) return false;
  if (!is_attribute(object, "dtype", source.dtype) || !is_attribute(object, "data", source.data)) return false;
  if (source.shape.end - source.shape.begin != expected.ndim) return false;
  if (source.strides.end - source.strides.begin != expected.ndim) return false;
  if (source.data->address != expected.data || source.data->device != expected.device) return false;
  Array found;
  read(source, found);
  const auto is_same_stride = [&](int64_t bytes, int64_t elements) { return bytes == elements * found.itemsize; };
  return found.dtype == expected.dtype && found.device_type == expected.device_type &&
         std::equal(found.shape, found.shape + found.ndim, expected.shape) &&
         std::equal(found.strides, found.strides + found.ndim, expected.strides, is_same_stride);
}

}  // namespace

bool try_read_cupy(PyObject* object, Array& array) {
  if (Py_TYPE(object) != readable_type) return false;
  const auto& source = *reinterpret_cast<const CupyArray*>(object);
  // An array whose __init__ has not run has None for its members.
  if (&source.data->header == Py_None) return false;
  read(source, array);
  return true;
}

void test_cupy_layout(PyObject* object, const Array& expected) {
  const bool is_plain_array = std::strcmp(Py_TYPE(object)->tp_name, "ndarray") == 0;
  const bool shows_enough = expected.ndim > 0 && expected.strides && expected.element_count() > 0;
  if (has_been_tested || !is_plain_array || !shows_enough) return;
  has_been_tested = true;
  if (!expected.is_in_memory_of(cuda::table) || !matches(object, expected)) return;
  readable_type = reinterpret_cast<PyTypeObject*>(Py_NewRef(Py_TYPE(object)));
}

}  // namespace kilnjit
