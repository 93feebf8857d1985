#include "python/numpy_dtype.h"

#include <iterator>

namespace kilnjit {
namespace {

constexpr int kNumpyFloat16 = 23;

// Asks Python about records, and about the bfloat16 and fp8 types of ml_dtypes. The last answer is cached.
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

}  // namespace

Element builtin_element(int type_number) {
  using enum Dtype;
  // C's long and long long have a type number each, so the 64-bit integers come twice.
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

Element element_of(NumpyDescr* descr) {
  Element element = builtin_element(descr->type_number);
  if (element.size == 0) element = unusual_element(descr);
  if (descr->byteorder == '>') element.dtype = Dtype::swapped;
  return element;
}

}  // namespace kilnjit
