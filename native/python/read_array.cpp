#include "python/read_array.h"

#include <algorithm>

#include "python/cupy_array.h"
#include "python/refusal.h"
#include "python/stream.h"
#include "python/torch_api.h"

namespace kilnjit {
namespace {

static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "shapes are read in place");

constexpr int kNumpyFloat16 = 23;
constexpr int kNumpyContiguous = 0x1;
constexpr int kNumpyWriteable = 0x400;
// np.broadcast_arrays sets this flag on arrays that still claim to be writable, but should not be written.
constexpr unsigned kNumpyWarnOnWrite = 1u << 31;

// Returns the dtype and size of one of NumPy's built-in number types. For any other type, the size is 0.
Element builtin_element(int type_number) {
  using enum Dtype;
  // C's long and long long have separate type numbers, so the 64-bit integers appear twice.
  static constexpr Element kByNumber[] = {
      {boolean, 1},   {int8, 1},
      {uint8, 1},     {int16, 2},
      {uint16, 2},    {int32, 4},
      {uint32, 4},    {int64, 8},
      {uint64, 8},    {int64, 8},
      {uint64, 8},    {float32, 4},
      {float64, 8},   {longdouble, sizeof(long double)},
      {complex64, 8}, {complex128, 16},
  };
  if (type_number >= 0 && type_number < std::ssize(kByNumber)) return kByNumber[type_number];
  return type_number == kNumpyFloat16 ? Element{float16, 2} : Element{other, 0};
}

// Asks Python about structured dtypes, and about ml_dtypes' bfloat16 and fp8 types. The last result is cached.
[[gnu::noinline]] Element unusual_element(NumpyDescr* descr) {
  static PyObject* last_dtype = nullptr;
  static Element last_element;
  auto* dtype = reinterpret_cast<PyObject*>(descr);
  if (dtype != last_dtype) {
    const Ref answer = own(PyObject_CallOneArg(imported(modules::kExporters, "numpy_element").get(), dtype));
    const char* name;
    int size;
    if (!PyArg_ParseTuple(answer.get(), "si", &name, &size)) throw PythonError{};
    last_element = {dtype_named(name), size};
    Py_XSETREF(last_dtype, Py_NewRef(dtype));
  }
  return last_element;
}

void read_buffer(PyObject* object, Array& array, Py_buffer& buffer, int flags = PyBUF_RECORDS_RO) {
  if (PyObject_GetBuffer(object, &buffer, flags) < 0) {
    buffer.obj = nullptr;
    refuse_with_exception("unreadable");
  }
  array.data = static_cast<char*>(buffer.buf);
  array.shape = buffer.shape;
  array.strides = buffer.strides;
  array.itemsize = buffer.itemsize;
  array.stride_unit = buffer.itemsize;
  array.ndim = buffer.ndim;
  array.dtype = dtype_from_format(buffer.format, buffer.itemsize);
  array.readonly = buffer.readonly;
  array.place_on_host();
}

PyObject* dlpack_method() {
  static PyObject* name = intern("__dlpack__");
  return name;
}

// By default, __dlpack__ makes the default stream wait for the array. Says whether that wait would abort a CUDA graph
// capture that is in progress.
bool would_break_capture(PyObject* object) {
  if (!is_framework_capturing()) return false;
  static PyObject* device_method = intern("__dlpack_device__");
  const Ref device(PyObject_CallMethodNoArgs(object, device_method));
  int type, index;
  if (!device || !PyArg_ParseTuple(device.get(), "ii", &type, &index)) refuse_with_exception("unreadable");
  return type == dlpack::kCuda || type == dlpack::kCudaManaged;
}

// JAX's __dlpack__ is a slow Python wrapper around a native function, so call the native function directly. Returns
// null, with no exception set, if JAX lacks the function or the function rejects the array.
PyObject* try_export_jax_array(PyObject* object) {
  static PyObject* function = nullptr;
  if (!function) function = call_imported(modules::kExporters, "jax_export_function").release();
  if (function == Py_None) return nullptr;
  PyObject* capsule = PyObject_CallOneArg(function, object);
  if (!capsule) take_exception();
  return capsule;
}

// Returns a new reference to a DLPack capsule for the array.
PyObject* export_dlpack(PyObject* object, Exporter exporter) {
  if (exporter == Exporter::jax) {
    if (PyObject* capsule = try_export_jax_array(object)) return capsule;
  }
  static PyObject* keywords = checked(Py_BuildValue("(NN)", intern("stream"), intern("max_version")));
  static PyObject* version = checked(Py_BuildValue("(ii)", 1, 0));
  static PyObject* do_not_wait = checked(PyLong_FromLong(-1));
  // A call with a CuPy array runs on CuPy's current stream, so it is already ordered after the array's pending work.
  const bool skips_waiting =
      exporter == Exporter::cupy || (exporter == Exporter::dlpack && would_break_capture(object));
  PyObject* args[] = {object, skips_waiting ? do_not_wait : Py_None, version};
  PyObject* capsule = PyObject_VectorcallMethod(dlpack_method(), args, 1, keywords);
  if (!capsule && PyErr_ExceptionMatches(PyExc_TypeError)) {
    // Producers older than DLPack 1.0 do not accept max_version.
    PyErr_Clear();
    capsule = PyObject_CallMethodNoArgs(object, dlpack_method());
  }
  if (!capsule) refuse_with_exception("unreadable");
  return capsule;
}

Framework framework_of(Exporter exporter) {
  switch (exporter) {
    case Exporter::cupy: return Framework::cupy;
    case Exporter::jax: return Framework::jax;
    default: return Framework::dlpack;
  }
}

// The capsule is never marked as consumed, so releasing `hold` runs the producer's deleter.
void read_dlpack(PyObject* object, Exporter exporter, Array& array, Hold& hold) {
  hold.owner = export_dlpack(object, exporter);
  if (PyCapsule_IsValid(hold.owner, "dltensor_versioned")) {
    const auto* versioned =
        static_cast<dlpack::VersionedTensor*>(PyCapsule_GetPointer(hold.owner, "dltensor_versioned"));
    if (versioned->major != 1) {
      refuse_with_object("unreadable", own(PyUnicode_FromFormat("it uses DLPack %u", versioned->major)));
    }
    array = Array::from_dlpack(versioned->tensor, framework_of(exporter));
    // If the producer exported a copy, writes would be lost, so treat the array as read-only.
    array.readonly = versioned->flags & (dlpack::kReadOnly | dlpack::kIsCopied);
  } else {
    const auto* tensor = static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(hold.owner, "dltensor"));
    if (!tensor) refuse_with_exception("unreadable");
    array = Array::from_dlpack(*tensor, framework_of(exporter));
  }
  if (exporter == Exporter::jax) array.readonly = true;
}

// Asks Python code for an ArrayDescription. Returns false if the object is not an array.
[[gnu::cold]] bool read_through_python(PyObject* object, Array& array, Hold& hold) {
  const Untraced untraced;
  hold.owner = PyObject_CallOneArg(imported(modules::kExporters, "describe").get(), object);
  if (!hold.owner) refuse_with_exception("unreadable");
  if (hold.owner == Py_None) return false;

  static PyObject* const address = intern("address");
  static PyObject* const dtype = intern("dtype");
  static PyObject* const itemsize = intern("itemsize");
  static PyObject* const layout = intern("layout");
  static PyObject* const device_type = intern("device_type");
  static PyObject* const device = intern("device");
  static PyObject* const is_readonly = intern("is_readonly");
  static PyObject* const is_torch = intern("is_torch");
  const auto field = [&](PyObject* name) { return own(PyObject_GetAttr(hold.owner, name)); };

  // `layout` is a bytes object with the shape and then the strides. `hold.owner` keeps it alive.
  char* layout_bytes;
  Py_ssize_t layout_size;
  if (PyBytes_AsStringAndSize(field(layout).get(), &layout_bytes, &layout_size) < 0) throw PythonError{};
  array.ndim = static_cast<int>(layout_size / (2 * sizeof(int64_t)));
  array.shape = reinterpret_cast<const int64_t*>(layout_bytes);
  array.strides = array.shape + array.ndim;
  array.data = static_cast<char*>(as_address(field(address).get()));
  array.dtype = dtype_named(as_text(field(dtype).get()));
  array.itemsize = as_integer(field(itemsize).get());
  array.stride_unit = array.itemsize;
  array.readonly = is_true(field(is_readonly).get());
  const Framework framework = is_true(field(is_torch).get()) ? Framework::torch : Framework::interface;
  const auto type_number = static_cast<int>(as_integer(field(device_type).get()));
  array.place_on(type_number, static_cast<int>(as_integer(field(device).get())), framework);
  return true;
}

}  // namespace

Element element_of(NumpyDescr* descr) {
  Element element = builtin_element(descr->type_number);
  if (element.size == 0) element = unusual_element(descr);
  if (descr->byteorder == '>') element.dtype = Dtype::swapped;
  return element;
}

void read_numpy(PyObject* object, Array& array) {
  const NumpyArray& source = numpy_array_in(object);
  const Element element = element_of(source.descr);
  array.data = source.data;
  array.shape = source.shape;
  array.strides = source.strides;
  array.itemsize = element.size;
  array.stride_unit = element.size;
  array.ndim = source.ndim;
  array.dtype = element.dtype;
  array.readonly = !(source.flags & kNumpyWriteable) || (source.flags & kNumpyWarnOnWrite);
  array.place_on_host();
}

Element plain_numpy_element(const NumpyArray& source) {
  constexpr unsigned kPlain = kNumpyContiguous | kNumpyWriteable;
  const bool is_plain = (source.flags & (kPlain | kNumpyWarnOnWrite)) == kPlain && source.descr->byteorder != '>';
  return is_plain ? builtin_element(source.descr->type_number) : Element{Dtype::other, 0};
}

bool read_array(PyObject* object, Exporter exporter, Array& array, Hold& hold) {
  switch (exporter) {
    case Exporter::torch: array = read_torch_tensor(object); return true;
    case Exporter::numpy: read_numpy(object, array); return true;
    case Exporter::cupy:
      if (try_read_cupy(object, array)) return true;
      read_dlpack(object, exporter, array, hold);
      test_cupy_layout(object, array);
      return true;
    case Exporter::jax:
    case Exporter::dlpack: read_dlpack(object, exporter, array, hold); return true;
    case Exporter::record:
      read_buffer(object, array, hold.buffer, PyBUF_STRIDED_RO);  // Request no format: NumPy builds it slowly.
      array.dtype = Dtype::record;
      return true;
    case Exporter::buffer:
    case Exporter::ctypes:
    case Exporter::handle: read_buffer(object, array, hold.buffer); return true;
    case Exporter::unusual: return read_through_python(object, array, hold);
    default: return false;
  }
}

bool test_numpy_layout(PyObject* probe) {
  ScopedHold hold;
  Array expected;
  read_buffer(probe, expected, hold.buffer);
  const NumpyArray& source = numpy_array_in(probe);
  const Ref dtype = attribute(probe, "dtype");
  // The layout may be wrong, so check the neighbouring members before dereferencing `shape` and `strides`.
  if (source.data != expected.data || source.ndim != expected.ndim) return false;
  if (reinterpret_cast<PyObject*>(source.descr) != dtype.get() || source.descr->byteorder != '=') return false;
  if (builtin_element(source.descr->type_number).size == 0) return false;
  if (static_cast<bool>(source.flags & kNumpyContiguous) != expected.is_contiguous()) return false;
  Array found;
  read_numpy(probe, found);
  return found.dtype == expected.dtype && found.readonly == expected.readonly &&
         std::equal(found.shape, found.shape + found.ndim, expected.shape) &&
         std::equal(found.strides, found.strides + found.ndim, expected.strides);
}

void order_before(PyObject* object, Framework framework, void* stream) {
  const Untraced untraced;
  const Ref handle = own(PyLong_FromVoidPtr(stream));
  Ref answer;
  if (framework == Framework::interface) {
    const Ref wait = imported(modules::kExporters, "wait_for_interface");
    answer = Ref(PyObject_CallFunctionObjArgs(wait.get(), object, handle.get(), nullptr));
  } else {
    static PyObject* keywords = checked(Py_BuildValue("(N)", intern("stream")));
    // DLPack uses None for the default stream.
    PyObject* args[] = {object, stream ? handle.get() : Py_None};
    answer = Ref(PyObject_VectorcallMethod(dlpack_method(), args, 1, keywords));
  }
  if (!answer) refuse_with_exception("unreadable");
}

Ref memory_owner(PyObject* object) {
  // Holding a torch tensor is not enough: `tensor.data = other` and set_() can free its memory. So return its storage.
  static PyObject* untyped_storage = intern("untyped_storage");
  switch (exporter_of(object)) {
    case Exporter::torch: return own(PyObject_CallMethodNoArgs(object, untyped_storage));
    case Exporter::unusual:
      return own(PyObject_CallOneArg(imported(modules::kExporters, "memory_owner").get(), object));
    default: return Ref::borrow(object);
  }
}

}  // namespace kilnjit
