#include "array.h"

#include <algorithm>

#include "refusal.h"
#include "stream.h"
#include "tensor_map.h"
#include "torch_tensor.h"

namespace kilnjit {
namespace {

static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "shapes are read in place");

// The heads of PyArrayObject and PyArray_Descr, which NumPy 1 and 2 share.
struct NumpyDescr {
  PyObject_HEAD PyTypeObject* scalar_type;
  char kind, letter, byteorder, unused;
  int number;
};
struct NumpyArray {
  PyObject_HEAD char* data;
  int ndim;
  int64_t* shape;
  int64_t* strides;
  PyObject* base;
  NumpyDescr* descr;
  int flags;
};
constexpr int kNpu = -1;  // As arrays.py says it.
constexpr int kNumpyWriteable = 0x400;
constexpr unsigned kNumpyWarnOnWrite = 1u << 31;  // np.broadcast_arrays sets it, with the flag above.

struct Element {
  Dtype dtype;
  int size;
};

Element builtin_element(int number) {
  using enum Dtype;
  static constexpr Element kByNumber[] = {{boolean, 1},   {int8, 1},
                                          {uint8, 1},     {int16, 2},
                                          {uint16, 2},    {int32, 4},
                                          {uint32, 4},    {int64, 8},
                                          {uint64, 8},    {int64, 8},
                                          {uint64, 8},    {float32, 4},
                                          {float64, 8},   {longdouble, sizeof(long double)},
                                          {complex64, 8}, {complex128, 16}};
  if (number >= 0 && number < 16) return kByNumber[number];
  return number == 23 ? Element{float16, 2} : Element{other, 0};
}

// Records, and the bfloat16 and fp8 types that ml_dtypes adds. The last answer is kept.
[[gnu::noinline]] Element unusual_element(NumpyDescr* descr) {
  static PyObject* last_descr = nullptr;
  static Element last;
  auto* dtype = reinterpret_cast<PyObject*>(descr);
  if (dtype != last_descr) {
    const Ref answer = own(PyObject_CallOneArg(imported("kilnjit.arrays", "numpy_element").get(), dtype));
    const char* name;
    int size;
    if (!PyArg_ParseTuple(answer.get(), "si", &name, &size)) throw PythonError{};
    last = {dtype_named(name), size};
    Py_XSETREF(last_descr, Py_NewRef(dtype));
  }
  return last;
}

void on_host(Array& array) {
  array.device = -1;
  array.memory = Memory::host;
  array.framework = Framework::none;
}

void from_numpy(PyObject* object, Array& array) {
  const auto& source = *reinterpret_cast<NumpyArray*>(object);
  Element element = builtin_element(source.descr->number);
  if (!element.size) element = unusual_element(source.descr);
  array.data = source.data;
  array.shape = source.shape;
  array.strides = source.strides;
  array.itemsize = array.stride_unit = element.size;
  array.ndim = source.ndim;
  array.dtype = source.descr->byteorder == '>' ? Dtype::swapped : element.dtype;
  array.readonly = !(source.flags & kNumpyWriteable) || (source.flags & kNumpyWarnOnWrite);
  on_host(array);
}

void from_buffer(PyObject* object, Array& array, Py_buffer& buffer) {
  if (PyObject_GetBuffer(object, &buffer, PyBUF_RECORDS_RO) < 0) {
    buffer.obj = nullptr;
    refuse("unreadable");
  }
  array.data = static_cast<char*>(buffer.buf);
  array.shape = buffer.shape;
  array.strides = buffer.strides;
  array.itemsize = array.stride_unit = buffer.itemsize;
  array.ndim = buffer.ndim;
  array.dtype = dtype_from_format(buffer.format, buffer.itemsize);
  array.readonly = buffer.readonly;
  on_host(array);
}

void place(Array& array, int device_type, int device, Framework framework) {
  if (device_type == dlpack::kCpu || device_type == dlpack::kCudaHost) return on_host(array);
  array.device = device;
  array.framework = framework;
  array.memory = device_type == dlpack::kCuda          ? Memory::device
                 : device_type == dlpack::kCudaManaged ? Memory::managed
                 : device_type == kNpu                 ? Memory::npu
                                                       : Memory::foreign;
}

void from_tensor(const dlpack::Tensor& tensor, Array& array, Framework framework) {
  array.data = reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset);
  array.shape = tensor.shape;
  array.strides = tensor.strides;
  array.itemsize = (tensor.bits * tensor.lanes + 7) / 8;
  array.stride_unit = 1;
  array.ndim = tensor.ndim;
  array.dtype = dtype_from_dlpack(tensor.code, tensor.bits, tensor.lanes);
  array.readonly = false;
  place(array, tensor.device_type, tensor.device_id, framework);
}

void from_torch(PyObject* object, Array& array) {
  dlpack::Tensor tensor;
  if (!read_torch_tensor(object, tensor)) refuse("unreadable");
  from_tensor(tensor, array, Framework::torch);
  if (is_lazy_view(object, tensor)) refuse("lazy");
  int64_t elements = array.count();
  if (!elements) return;
  if (tensor.strides) {
    elements = 1;
    for (int axis = 0; axis < tensor.ndim; ++axis) elements += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  if (!has_memory(object, tensor, elements * array.itemsize)) refuse("no_memory");
}

PyObject* dlpack_method() {
  static PyObject* name = intern("__dlpack__");
  return name;
}

// A producer that is given no stream makes the default stream wait for it, which would end a graph's capture.
bool must_not_order(PyObject* object) {
  if (!framework_is_capturing()) return false;
  static PyObject* device_method = intern("__dlpack_device__");
  const Ref device(PyObject_CallMethodNoArgs(object, device_method));
  int type, index;
  if (!device || !PyArg_ParseTuple(device.get(), "ii", &type, &index)) refuse("unreadable");
  return type == dlpack::kCuda || type == dlpack::kCudaManaged;
}

// The capsule is never marked as used, so dropping it runs the producer's deleter.
void from_dlpack(PyObject* object, Exporter exporter, Array& array, Hold& hold) {
  static PyObject* keywords = checked(Py_BuildValue("(NN)", intern("stream"), intern("max_version")));
  static PyObject* version = checked(Py_BuildValue("(ii)", 1, 0));
  static PyObject* do_not_wait = checked(PyLong_FromLong(-1));
  const bool cupy = exporter == Exporter::cupy;
  const bool unordered = cupy || (exporter == Exporter::dlpack && must_not_order(object));
  PyObject* args[] = {object, unordered ? do_not_wait : Py_None, version};
  hold.owner = PyObject_VectorcallMethod(dlpack_method(), args, 1, keywords);
  if (!hold.owner && PyErr_ExceptionMatches(PyExc_TypeError)) {  // A producer from before DLPack 1.0.
    PyErr_Clear();
    hold.owner = PyObject_CallMethodNoArgs(object, dlpack_method());
  }
  if (!hold.owner) refuse("unreadable");
  const Framework framework = cupy ? Framework::cupy : exporter == Exporter::jax ? Framework::jax : Framework::dlpack;
  if (PyCapsule_IsValid(hold.owner, "dltensor_versioned")) {
    const auto& managed =
        *static_cast<dlpack::VersionedTensor*>(PyCapsule_GetPointer(hold.owner, "dltensor_versioned"));
    if (managed.major != 1) refuse("unreadable", own(PyUnicode_FromFormat("it uses DLPack %u", managed.major)));
    from_tensor(managed.tensor, array, framework);
    array.readonly = managed.flags & (dlpack::kReadOnly | dlpack::kIsCopied);
  } else {
    const auto* tensor = static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(hold.owner, "dltensor"));
    if (!tensor) refuse("unreadable");
    from_tensor(*tensor, array, framework);
  }
  array.readonly |= exporter == Exporter::jax;
}

[[gnu::cold]] bool from_python(PyObject* object, Array& array, Hold& hold) {
  const Untraced untraced;
  hold.owner = PyObject_CallOneArg(imported("kilnjit.arrays", "describe").get(), object);
  if (!hold.owner) refuse("unreadable");
  if (hold.owner == Py_None) return false;
  PyObject* address;
  const char *dtype, *layout;
  Py_ssize_t layout_size;
  int device_type, device, readonly, torch;
  if (!PyArg_ParseTuple(hold.owner, "Osly#iipp", &address, &dtype, &array.itemsize, &layout, &layout_size, &device_type,
                        &device, &readonly, &torch))
    throw PythonError{};
  array.data = static_cast<char*>(as_address(address));
  array.ndim = static_cast<int>(layout_size / (2 * sizeof(int64_t)));
  array.shape = reinterpret_cast<const int64_t*>(layout);
  array.strides = array.shape + array.ndim;
  array.stride_unit = array.itemsize;
  array.dtype = dtype_named(dtype);
  array.readonly = readonly;
  place(array, device_type, device, torch ? Framework::torch : Framework::interface);
  return true;
}

}  // namespace

void Array::element_strides(int64_t* out) const {
  int64_t packed = 1;
  for (int axis = ndim; axis-- > 0; packed *= shape[axis]) {
    if (strides && stride_unit == 1) {  // Dividing is slow.
      out[axis] = strides[axis];
      continue;
    }
    const bool whole = strides && stride_unit && strides[axis] % stride_unit == 0;
    if (strides && !whole && shape[axis] > 1) refuse("uneven");
    out[axis] = whole ? strides[axis] / stride_unit : packed;
  }
}

bool describe(PyObject* object, Exporter exporter, Array& array, Hold& hold) {
  using enum Exporter;
  switch (exporter) {
    case torch: from_torch(object, array); return true;
    case numpy: from_numpy(object, array); return true;
    case cupy:
    case jax:
    case dlpack: from_dlpack(object, exporter, array, hold); return true;
    case buffer:
    case record:
    case ctypes:
    case handle: from_buffer(object, array, hold.buffer); return true;
    case unusual: return from_python(object, array, hold);
    default: return false;
  }
}

bool test_numpy_layout(PyObject* probe) {
  ScopedHold hold;
  Array expected, found;
  from_buffer(probe, expected, hold.buffer);
  const auto& source = *reinterpret_cast<NumpyArray*>(probe);
  const Ref dtype = own(PyObject_GetAttrString(probe, "dtype"));
  // No pointer is followed unless those on both sides of it are right.
  if (source.data != expected.data || source.ndim != expected.ndim) return false;
  if (reinterpret_cast<PyObject*>(source.descr) != dtype.get() || source.descr->byteorder != '=') return false;
  if (!builtin_element(source.descr->number).size) return false;
  from_numpy(probe, found);
  return found.dtype == expected.dtype && found.readonly == expected.readonly &&
         std::equal(found.shape, found.shape + found.ndim, expected.shape) &&
         std::equal(found.strides, found.strides + found.ndim, expected.strides);
}

void order_before(PyObject* object, Framework framework, void* stream) {
  const Untraced untraced;
  const Ref handle = own(PyLong_FromVoidPtr(stream));
  Ref answer;
  if (framework == Framework::interface) {
    const Ref wait = imported("kilnjit.arrays", "wait_for_interface");
    answer = Ref(PyObject_CallFunctionObjArgs(wait.get(), object, handle.get(), nullptr));
  } else {
    static PyObject* keywords = checked(Py_BuildValue("(N)", intern("stream")));
    PyObject* args[] = {object, stream ? handle.get() : Py_None};  // For DLPack, None is the default stream.
    answer = Ref(PyObject_VectorcallMethod(dlpack_method(), args, 1, keywords));
  }
  if (!answer) refuse("unreadable");
}

Ref keepsake(PyObject* object) {
  if (Py_IS_TYPE(object, &tensor_map_type)) object = reinterpret_cast<TensorMapObject*>(object)->array;
  // `tensor.data = other` and set_() would free the old memory of a tensor that is still referenced.
  const Exporter exporter = exporter_of(object);
  if (exporter == Exporter::unusual)
    return own(PyObject_CallOneArg(imported("kilnjit.arrays", "keepsake").get(), object));
  if (exporter != Exporter::torch) return Ref::borrow(object);
  static PyObject* untyped_storage = intern("untyped_storage");
  return own(PyObject_CallMethodNoArgs(object, untyped_storage));
}

}  // namespace kilnjit
