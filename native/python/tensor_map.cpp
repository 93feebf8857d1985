#include "python/tensor_map.h"

#include <cstring>

#include "python/markers.h"
#include "python/module_parts.h"
#include "python/numbers.h"
#include "python/read_array.h"
#include "python/refusal.h"
#include "python/torch_api.h"

namespace kilnjit {
namespace {

constexpr const char* kSignature = "tensor_map(x, *, box, ...)";
// A loose bound, so that the arithmetic in core/cuda/tensor_map.cpp cannot overflow. That file checks the real limits.
constexpr long long kMaxAxisValue = 1ll << 40;

struct TensorMapObject {
  PyObject header;
  PyObject* array;
  PyObject* capsule;  // Keeps a DLPack array's memory alive, even if JAX deletes the array. May be null.
  bool is_operators;
  TensorMap map;
};

PyTypeObject tensor_map_type = make_type("kilnjit.TensorMap", sizeof(TensorMapObject), Py_TPFLAGS_HAVE_GC,
                                         "A CUtensorMap. It keeps its array alive; bytes() gives its 128 bytes.");

TensorMapObject& as_map_object(PyObject* self) { return *reinterpret_cast<TensorMapObject*>(self); }

template <class... Values>
[[noreturn, gnu::cold]] void reject(const char* format, Values... values) {
  const Ref text = own(PyUnicode_FromFormat(format, values...));
  fail("ArgumentError", "%s\n  %U", kSignature, text.get());
}

// The arguments of tensor_map. An argument that was omitted, or passed as None, is null.
struct Given {
  PyObject* x = nullptr;
  PyObject* box = nullptr;
  PyObject* swizzle = nullptr;
  PyObject* l2_promotion = nullptr;
  PyObject* oob_fill = nullptr;
  PyObject* dtype = nullptr;
  PyObject* shape = nullptr;
  PyObject* strides = nullptr;

  Given(PyObject* const* args, Py_ssize_t count, PyObject* keyword_names) {
    static PyObject* const names[] = {intern("box"),   intern("swizzle"), intern("l2_promotion"), intern("oob_fill"),
                                      intern("dtype"), intern("shape"),   intern("strides"),      intern("x")};
    PyObject** const fields[] = {&box, &swizzle, &l2_promotion, &oob_fill, &dtype, &shape, &strides, &x};
    if (count > 1) reject("takes only the array by position, but got %zd arguments.", count);
    if (count == 1) x = args[0];
    for (size_t i = 0; i < keyword_count(keyword_names); ++i) {
      PyObject* name = PyTuple_GET_ITEM(keyword_names, i);
      PyObject* value = args[count + i];
      const size_t field = index_of(name, names);
      if (field == std::size(names)) reject("has no parameter %R.", name);
      if (*fields[field]) reject("got %R twice.", name);
      if (value != Py_None) *fields[field] = value;
    }
    if (!x) reject("needs an array.");
    if (!box) reject("needs box=, the shape of the tile that one TMA copy transfers.");
  }
};

inline void read_axis_values(PyObject* value, const char* name, AxisValues& out) {
  const bool is_sequence = PyTuple_Check(value) || PyList_Check(value);
  // Re-read the length on each iteration, because an item's __index__ method can resize the list.
  const auto length = [&] { return is_sequence ? PySequence_Fast_GET_SIZE(value) : 1; };
  for (out.count = 0; out.count < length(); ++out.count) {
    PyObject* item = is_sequence ? PySequence_Fast_GET_ITEM(value, out.count) : value;
    long long number;
    if (out.count == kMaxMapRank || !read_integer(item, 0, kMaxAxisValue, number)) {
      reject("%s= needs 1 to 5 integers that are not negative, but got %R.", name, value);
    }
    out[out.count] = number;
  }
}

inline int read_width(PyObject* value, const char* name, int narrowest) {
  long long bytes;
  const bool is_valid = read_integer(value, 0, 4 * narrowest, bytes) &&
                        (bytes == 0 || bytes == narrowest || bytes == 2 * narrowest || bytes == 4 * narrowest);
  if (!is_valid) {
    reject("%s= needs 0, %d, %d or %d bytes, but got %R.", name, narrowest, 2 * narrowest, 4 * narrowest, value);
  }
  return static_cast<int>(bytes);
}

bool read_nan_fill(PyObject* value) {
  if (PyUnicode_Check(value)) {
    if (PyUnicode_CompareWithASCIIString(value, "nan") == 0) return true;
    if (PyUnicode_CompareWithASCIIString(value, "zero") == 0) return false;
  }
  reject("oob_fill= needs 'zero' or 'nan', but got %R.", value);
}

MapElement read_element(PyObject* dtype) {
  static PyObject* answers = checked(PyDict_New());
  Ref answer = Ref::borrow(PyDict_GetItem(answers, dtype));
  if (!answer) {
    answer = own(PyObject_CallOneArg(imported(modules::kExporters, "map_element").get(), dtype));
    if (PyDict_SetItem(answers, dtype, answer.get()) < 0) throw PythonError{};
  }
  const char* name;
  int size;
  if (!PyArg_ParseTuple(answer.get(), "si", &name, &size)) throw PythonError{};
  if (std::strcmp(name, "tfloat32") == 0) return tfloat32_element();
  return map_element(dtype_named(name), size);
}

void read_request(const Given& given, MapRequest& request) {
  if (given.dtype) request.element = read_element(given.dtype);
  if (given.shape) read_axis_values(given.shape, "shape", request.shape.emplace());
  if (given.strides) read_axis_values(given.strides, "strides", request.strides.emplace());
  read_axis_values(given.box, "box", request.box);
  if (given.swizzle) request.swizzle = read_width(given.swizzle, "swizzle", 32);
  if (given.oob_fill) request.fills_with_nan = read_nan_fill(given.oob_fill);
  if (given.l2_promotion) request.l2_promotion = read_width(given.l2_promotion, "l2_promotion", 64);
}

PyObject* tensor_map(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* keyword_names) {
  return guarded([&] {
    const Given given(args, count, keyword_names);
    PyObject* x = unwrapped(given.x);
    Ref self = own(PyObject_GC_New(PyObject, &tensor_map_type));
    TensorMapObject& object = as_map_object(self.get());
    object.array = Py_NewRef(x);
    object.capsule = nullptr;
    object.is_operators = false;
    try {
      ScopedHold hold;
      Array array;
      if (!read_array(x, exporter_of(x), array, hold)) reject("needs an array, but got %s.", Py_TYPE(x)->tp_name);
      MapRequest request;
      read_request(given, request);
      make_tensor_map(array, request, object.map);
      if (hold.owner && PyCapsule_CheckExact(hold.owner)) object.capsule = Py_NewRef(hold.owner);
    } catch (const BadTensorMap& error) {
      reject("%s", error.message.c_str());
    } catch (const Refusal& refusal) {
      raise_refusal(own(PyUnicode_FromString(kSignature)).get(), refusal, x);
    }
    PyObject_GC_Track(self.get());
    return self.release();
  });
}

bool has_moved(const TensorMapObject& object) {
  dlpack::Tensor tensor;
  if (has_last_torch_type(object.array) && torch::try_describe(torch_tensor_in(object.array), tensor)) {
    if (tensor.address() == reinterpret_cast<uintptr_t>(object.map.address)) return false;
  }
  ScopedHold hold;
  Array array;
  return !read_array(object.array, exporter_of(object.array), array, hold) || array.data != object.map.address;
}

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  constexpr int kReadOnly = 1;
  return PyBuffer_FillInfo(view, self, as_map_object(self).map.bytes, kTensorMapBytes, kReadOnly, flags);
}

PyMethodDef functions[] = {
    {"tensor_map", as_method(tensor_map), METH_FASTCALL | METH_KEYWORDS,
     "tensor_map(x, *, box, swizzle=0, l2_promotion=0, oob_fill='zero', dtype=None, shape=None, strides=None)\n--\n\n"
     "Make a TMA descriptor of `x` for a CUtensorMap parameter.\n\n"
     "`box`, `shape` and `strides` are in elements, in x's axis order. `swizzle` and `l2_promotion` are in bytes."},
    {},
};

}  // namespace

bool is_tensor_map(PyObject* object) { return Py_IS_TYPE(object, &tensor_map_type); }

const TensorMap& tensor_map_in(PyObject* object) { return as_map_object(object).map; }

const TensorMap& checked_tensor_map(PyObject* object) {
  if (!is_tensor_map(object)) refuse("type");
  const TensorMapObject& map_object = as_map_object(object);
  const Framework framework = map_object.map.framework;
  const bool can_move = framework == Framework::torch || framework == Framework::interface;
  if (can_move && has_moved(map_object)) refuse("moved");
  return map_object.map;
}

PyObject* array_behind(PyObject* argument) {
  PyObject* value = unwrapped(argument);
  return is_tensor_map(value) ? as_map_object(value).array : value;
}

PyObject* new_tensor_map(PyObject* const* args, PyObject* keyword_names) {
  PyObject* self = tensor_map(nullptr, args, 1, keyword_names);
  if (self) as_map_object(self).is_operators = true;
  return self;
}

bool is_operators_map(PyObject* object) { return is_tensor_map(object) && as_map_object(object).is_operators; }

MapRequest read_map_request(PyObject* const* args, PyObject* keyword_names) {
  MapRequest request;
  try {
    read_request(Given(args, 1, keyword_names), request);
  } catch (const BadTensorMap& error) {
    reject("%s", error.message.c_str());
  }
  return request;
}

void add_tensor_map(PyObject* module) {
  static PyBufferProcs buffer{get_buffer, nullptr};
  tensor_map_type.tp_as_buffer = &buffer;
  own_members<TensorMapObject, &TensorMapObject::capsule, &TensorMapObject::array>(tensor_map_type);
  add_type(module, tensor_map_type);
  add_functions(module, functions);
}

}  // namespace kilnjit
