#include "tensor_map.h"

#include <kilnjit/detail/tensor_map_bit.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "driver.h"
#include "markers.h"
#include "numbers.h"
#include "refusal.h"
#include "torch_tensor.h"

namespace kilnjit {

PyTypeObject tensor_map_type = make_type("kilnjit.TensorMap", sizeof(TensorMapObject), Py_TPFLAGS_HAVE_GC,
                                         "A CUtensorMap. It keeps its array alive; bytes() gives its 128 bytes.");

namespace {

template <class... Values>
[[noreturn, gnu::cold]] void reject(const char* format, Values... values) {
  const Ref text = own(PyUnicode_FromFormat(format, values...));
  fail("ArgumentError", "tensor_map(x, *, box, ...)\n  %U", text.get());
}

struct Arguments {
  PyObject *x = nullptr, *box = nullptr, *swizzle = nullptr, *l2_promotion = nullptr, *oob_fill = nullptr;
  PyObject *dtype = nullptr, *shape = nullptr, *strides = nullptr;

  Arguments(PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
    static PyObject* const names[] = {intern("box"),   intern("swizzle"), intern("l2_promotion"), intern("oob_fill"),
                                      intern("dtype"), intern("shape"),   intern("strides"),      intern("x")};
    PyObject** const fields[] = {&box, &swizzle, &l2_promotion, &oob_fill, &dtype, &shape, &strides, &x};
    if (count > 1) reject("takes only the array by position, but got %zd arguments.", count);
    if (count) x = args[0];
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
      PyObject* name = PyTuple_GET_ITEM(keywords, i);
      const size_t at = index_of(name, names);
      if (at == std::size(names)) reject("has no parameter %R.", name);
      if (*fields[at]) reject("got %R twice.", name);
      if (args[count + i] != Py_None) *fields[at] = args[count + i];
    }
    if (!x || !box) reject("needs %s.", x ? "box=, the shape of the tile that one copy moves" : "an array");
  }
};

// Returns how many there are.
inline int read_numbers(PyObject* value, const char* name, int64_t (&out)[kMaxRank]) {
  const bool several = PyTuple_Check(value) || PyList_Check(value);
  int count = 0;
  for (long long number; count < (several ? PySequence_Fast_GET_SIZE(value) : 1); ++count) {
    if (count == kMaxRank ||
        !read_integer(several ? PySequence_Fast_GET_ITEM(value, count) : value, 0, 1ll << 40, number))
      reject("%s= needs 1 to 5 integers that are not negative, but got %R.", name, value);
    out[count] = number;
  }
  return count;
}

// The driver numbers these choices 0, then `first` bytes, twice that and four times that.
inline int read_width(PyObject* value, const char* name, int first) {
  long long bytes = 0;
  if (value && !(read_integer(value, 0, 4 * first, bytes) && (!bytes || (bytes >= first && !(bytes & (bytes - 1))))))
    reject("%s= needs 0, %d, %d or %d bytes, but got %R.", name, first, 2 * first, 4 * first, value);
  return std::bit_width(static_cast<unsigned>(bytes / first));
}

struct Element {
  int type, size;
  bool floating;
};

// A copy does not look at its elements, so those that the driver has no name for move as unsigned integers.
Element element_of(Dtype dtype, int64_t size) {
  using namespace cuda;
  switch (dtype) {
    case Dtype::int32: return {kMapI32, 4, false};
    case Dtype::int64: return {kMapI64, 8, false};
    case Dtype::float16: return {kMapF16, 2, true};
    case Dtype::bfloat16: return {kMapBf16, 2, true};
    case Dtype::float32: return {kMapF32, 4, true};
    case Dtype::float64: return {kMapF64, 8, true};
    default: break;
  }
  if (size != 1 && size != 2 && size != 4 && size != 8)
    reject("needs elements of 1, 2, 4 or 8 bytes, but got %s. View them as another type with dtype=.", name_of(dtype));
  return {size == 1 ? kMapU8 : size == 2 ? kMapU16 : size == 4 ? kMapU32 : kMapU64, static_cast<int>(size), false};
}

Element element_named(PyObject* dtype) {
  static PyObject* known = checked(PyDict_New());
  Ref answer = Ref::borrow(PyDict_GetItem(known, dtype));
  if (!answer) {
    answer = own(PyObject_CallOneArg(imported("kilnjit.arrays", "map_element").get(), dtype));
    if (PyDict_SetItem(known, dtype, answer.get()) < 0) throw PythonError{};
  }
  const char* name;
  int size;
  if (!PyArg_ParseTuple(answer.get(), "si", &name, &size)) throw PythonError{};
  return std::strcmp(name, "tfloat32") ? element_of(dtype_named(name), size) : Element{cuda::kMapTf32, 4, true};
}

// In the tensor's order, and in elements.
struct Layout {
  int rank;
  int64_t shape[kMaxRank], strides[kMaxRank];

  Layout(const Arguments& given, const Array& array, int size) {
    if (given.shape) {
      rank = read_numbers(given.shape, "shape", shape);
      int64_t packed = 1;
      for (int axis = rank; axis-- > 0; packed = std::min<__int128>(__int128{packed} * shape[axis], 1ll << 41))
        strides[axis] = packed;
      if (!given.strides && !array.contiguous())
        reject("needs strides= beside shape=, since the array is not contiguous.");
    } else {
      rank = array.ndim;
      if (rank < 1 || rank > kMaxRank) reject("needs 1 to 5 dimensions, but got %d. Reshape the array.", rank);
      std::memcpy(shape, array.shape, rank * sizeof(int64_t));
      array.element_strides(strides);
      if (shape[rank - 1] == 1) strides[rank - 1] = 1;
      if (size != array.itemsize) resize_elements(array.itemsize, size);
    }
    if (given.strides && read_numbers(given.strides, "strides", strides) != rank)
      reject("strides= needs one number for each of the %d dimensions, but got %R.", rank, given.strides);
    if (rank < 1) reject("shape= needs 1 to 5 dimensions.");
    if (given.shape || given.strides) check_within(array, size);
  }

  // As view(dtype) does: the last axis grows or shrinks.
  void resize_elements(int64_t from, int to) {
    for (int axis = 0; axis < rank; ++axis) {
      int64_t& count = axis == rank - 1 ? shape[axis] : strides[axis];
      if (count * from % to)
        reject("cannot view the array's rows as elements of %d bytes. Give shape= and strides=.", to);
      count = count * from / to;
    }
  }

  void check_within(const Array& array, int size) const {
    __int128 reach = size, span = array.count() ? array.itemsize : 0;
    for (int axis = 0; axis < rank; ++axis) reach += __int128{shape[axis] - 1} * strides[axis] * size;
    if (!array.strides) span *= array.count();
    for (int axis = 0; array.strides && span && axis < array.ndim; ++axis)
      if (array.strides[axis] > 0)
        span += __int128{array.shape[axis] - 1} * array.strides[axis] * (array.itemsize / array.stride_unit);
    if (reach > span) reject("shape= and strides= reach past the array's %lld bytes.", static_cast<long long>(span));
  }
};

void encode(const Arguments& given, const Array& array, Encoding& encoding, cuda::TensorMap& map) {
  if (array.memory != Memory::device && array.memory != Memory::managed)
    reject("needs an array in GPU memory. Move it to the device first.");
  if (reinterpret_cast<uintptr_t>(array.data) % 16)
    reject("needs an address that is a multiple of 16, but got %p.", array.data);
  const Element element = given.dtype ? element_named(given.dtype) : element_of(array.dtype, array.itemsize);
  const Layout layout(given, array, element.size);
  const int rank = layout.rank;
  int64_t tile[kMaxRank];
  if (read_numbers(given.box, "box", tile) != rank)
    reject("box= needs one number for each of the %d dimensions, but got %R.", rank, given.box);

  if (const long long stride = layout.strides[rank - 1]; stride != 1)
    reject("needs a stride of 1 on the last axis, but got %lld. For a column-major array, pass its transpose.", stride);

  // The driver wants the innermost dimension first, and strides in bytes without the innermost.
  auto &shape = encoding.shape, &strides = encoding.strides;
  auto& box = encoding.box;
  for (int axis = 0; axis < rank; ++axis) {
    const long long extent = layout.shape[axis];
    long long stride = layout.strides[axis] * element.size;
    if (extent < 1 || extent > 1ll << 32)
      reject("needs 1 to 2**32 elements an axis, but axis %d has %lld.", axis, extent);
    if (tile[axis] < 1 || tile[axis] > 256) reject("box= needs 1 to 256 elements an axis, but got %R.", given.box);
    if (axis < rank - 1) {
      if (extent == 1) stride = std::max(0ll, (stride + 15) / 16 * 16);  // It is never used.
      if (stride < 0 || stride % 16 || stride >= 1ll << 40)
        reject("needs strides that are multiples of 16 bytes below 2**40, but axis %d has %lld. Pad the rows.", axis,
               stride);
    }
    shape[rank - 1 - axis] = extent;
    strides[rank - 1 - axis] = stride;
    box[rank - 1 - axis] = static_cast<unsigned>(tile[axis]);
  }

  const int swizzle = read_width(given.swizzle, "swizzle", 32), row = static_cast<int>(box[0]) * element.size;
  if (row % 16) reject("box= needs a last axis of a multiple of 16 bytes, but %R has %d.", given.box, row);
  if (swizzle && row > 16 << swizzle)
    reject("box= needs a last axis of at most the swizzle's %d bytes, but %R has %d.", 16 << swizzle, given.box, row);
  const auto fill_is = [&](const char* text) {
    return PyUnicode_Check(given.oob_fill) && !PyUnicode_CompareWithASCIIString(given.oob_fill, text);
  };
  const bool nan_fill = given.oob_fill && fill_is("nan");
  if (given.oob_fill && !nan_fill && !fill_is("zero"))
    reject("oob_fill= needs 'zero' or 'nan', but got %R.", given.oob_fill);
  if (nan_fill && !element.floating) reject("oob_fill='nan' needs 16, 32 or 64-bit floats.");
  const int promotion = read_width(given.l2_promotion, "l2_promotion", 64);

  static constexpr unsigned kSteps[kMaxRank] = {1, 1, 1, 1, 1};
  const ContextScope context(array.device);
  check(driver().encode_tiled(&map, element.type, rank, array.data, shape, strides + 1, box, kSteps, 0, swizzle,
                              promotion, nan_fill),
        "encoding a tensor map");
  clear_unsafe_bit(&map, element.type, rank, shape, strides + 1);
  encoding.type = element.type;
  encoding.rank = rank;
  encoding.swizzle = swizzle;
  encoding.l2_promotion = promotion;
  encoding.nan_fill = nan_fill;
}

TensorMapObject& as_map(PyObject* self) { return *reinterpret_cast<TensorMapObject*>(self); }

PyObject* tensor_map(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    const Arguments given(args, count, keywords);
    PyObject* x = unwrapped(given.x);
    ScopedHold hold;
    Array array;
    cuda::TensorMap map;  // The driver wants it aligned, as an object's bytes are not.
    Ref self = own(PyObject_GC_New(PyObject, &tensor_map_type));
    TensorMapObject& made = as_map(self.get());
    made.array = Py_NewRef(x);
    made.encoding = {};
    try {
      if (!describe(x, exporter_of(x), array, hold)) reject("needs an array, but got %s.", Py_TYPE(x)->tp_name);
      encode(given, array, made.encoding, map);
    } catch (const Refusal& refusal) {
      raise_refusal(own(PyUnicode_FromString("tensor_map(x, *, box, ...)")).get(), refusal, x);
    }
    made.address = array.data;
    made.device = array.device;
    made.framework = array.framework;
    std::memcpy(made.bytes, &map, sizeof map);
    PyObject_GC_Track(self.get());
    return self.release();
  });
}

PyMethodDef functions[] = {
    {"tensor_map", method(tensor_map), METH_FASTCALL | METH_KEYWORDS,
     "tensor_map(x, *, box, swizzle=0, l2_promotion=0, oob_fill='zero', dtype=None, shape=None, strides=None)\n--\n\n"
     "Make a TMA descriptor of `x` for a CUtensorMap parameter.\n\n"
     "`box`, `shape` and `strides` count elements, in the tensor's order. `swizzle` and `l2_promotion` count bytes."},
    {}};

}  // namespace

void check_unmoved(const TensorMapObject& map) {
  if (map.framework != Framework::torch) return;
  dlpack::Tensor tensor;
  if (is_recent_torch_type(map.array) && read_torch_tensor_quietly(map.array, tensor) &&
      static_cast<char*>(tensor.data) + tensor.byte_offset == map.address)
    return;
  ScopedHold hold;
  Array now;
  if (!describe(map.array, exporter_of(map.array), now, hold) || now.data != map.address) refuse("moved");
}

void add_tensor_map(PyObject* module) {
  static PyBufferProcs buffer{[](PyObject* self, Py_buffer* view, int flags) {
                                return PyBuffer_FillInfo(view, self, as_map(self).bytes, sizeof(cuda::TensorMap), 1,
                                                         flags);
                              },
                              nullptr};
  tensor_map_type.tp_as_buffer = &buffer;
  tensor_map_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(as_map(self).array);
    return 0;
  };
  tensor_map_type.tp_dealloc = [](PyObject* self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(as_map(self).array);
    PyObject_GC_Del(self);
  };
  add_type(module, tensor_map_type);
  if (PyModule_AddFunctions(module, functions) < 0) throw PythonError{};
}

}  // namespace kilnjit
