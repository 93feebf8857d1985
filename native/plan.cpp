#include "plan.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "dlpack_abi.h"

namespace kilnjit {
namespace {

template <class Enum, size_t N>
Enum named(const char* name, const char* const (&names)[N]) {
  for (size_t i = 0; i < N; ++i)
    if (!std::strcmp(name, names[i])) return static_cast<Enum>(i);
  fail("LoadError", "the call core does not know '%s'. Reinstall kilnjit.", name);
}

DtypeSet dtypes_named(PyObject* names) {
  DtypeSet dtypes = 0;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); ++i) {
    const char* name = PyUnicode_AsUTF8(PyTuple_GET_ITEM(names, i));
    if (!name) throw PythonError{};
    dtypes |= std::strcmp(name, "any") ? bit(dtype_named(name)) : kAnyDtype;
  }
  return dtypes;
}

Parameter read_parameter(PyObject* description) {
  Parameter parameter{};
  PyObject *name, *accepts, *doubtful;
  const char *kind, *dtype;
  int writes, takes_stream, takes_text;
  if (!PyArg_ParseTuple(description, "OssO!O!IIIIppp", &name, &kind, &dtype, &PyTuple_Type, &accepts, &PyTuple_Type,
                        &doubtful, &parameter.size, &parameter.align, &parameter.rank, &parameter.element_size, &writes,
                        &takes_stream, &takes_text))
    throw PythonError{};
  parameter.name = Ref::borrow(name);
  parameter.kind = named<Kind>(kind, {"pointer", "tensor", "integer", "real", "complex", "stream", "record",
                                      "tensor_map", "none", "text", "status"});
  parameter.dtype = dtype_named(dtype);
  parameter.doubtful = dtypes_named(doubtful);
  parameter.accepts = dtypes_named(accepts) & ~parameter.doubtful;
  parameter.writes = writes;
  parameter.takes_stream = takes_stream;
  parameter.takes_text = takes_text;
  return parameter;
}

}  // namespace

Plan::Plan(PyObject* description) {
  PyObject *shown, *loader, *address, *returned, *list;
  const char* target_name;
  if (!PyArg_ParseTuple(description, "OsOOOO!", &shown, &target_name, &loader, &address, &returned, &PyTuple_Type,
                        &list))
    throw PythonError{};
  signature = Ref::borrow(shown);
  load = Ref::borrow(loader);
  target = named<Target>(target_name, {"host", "cuda_host", "npu_host", "kernel"});
  usual_device = target == Target::host ? dlpack::kCpu : target == Target::npu_host ? 0 : dlpack::kCuda;
  thunk = reinterpret_cast<decltype(thunk)>(as_address(address));
  result = read_parameter(returned);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(list); ++i) {
    Parameter& parameter = parameters.emplace_back(read_parameter(PyTuple_GET_ITEM(list, i)));
    const size_t align = std::max<size_t>(parameter.kind == Kind::pointer ? 8 : parameter.align, 8);
    parameter.offset = static_cast<uint32_t>((value_bytes + align - 1) / align * align);
    value_bytes = parameter.offset + (parameter.size + 7) / 8 * 8;  // Integers are stored as 8 bytes.
  }
  required = parameters.size();
  while (required && parameters[required - 1].kind == Kind::stream) --required;
}

}  // namespace kilnjit
