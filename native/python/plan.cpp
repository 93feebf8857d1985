#include "python/plan.h"

#include <cstring>

#include "python/description.h"

namespace kilnjit {
namespace {

// These names are in the same order as the enumerators of Kind and EntryKind.
constexpr const char* kKindNames[] = {"pointer",    "tensor", "integer", "real",   "complex", "stream", "record",
                                      "tensor_map", "none",   "text",    "status", "span",    "encoded"};
constexpr const char* kEntryKindNames[] = {"plain", "launcher", "kernel"};

DtypeSet dtypes_field(PyObject* object, const char* field) {
  DtypeSet dtypes = 0;
  for (const Ref& item : items_of(attribute(object, field).get())) {
    const char* name = as_text(item.get());
    dtypes |= std::strcmp(name, "any") == 0 ? kAnyDtype : bit(dtype_named(name));
  }
  return dtypes;
}

Parameter read_parameter(PyObject* description) {
  Parameter parameter;
  parameter.kind = enum_field<Kind>(description, "kind", kKindNames);
  parameter.dtype = dtype_named(as_text(attribute(description, "dtype").get()));
  parameter.accepted_dtypes = dtypes_field(description, "accepted_dtypes");
  parameter.takes_description = flag_field(description, "takes_description");
  // Only a DLTensor struct that the caller built is passed as it is. For an ordinary array, kilnjit builds a DLTensor.
  if (parameter.takes_description) parameter.accepted_dtypes = bit(Dtype::record);
  if (optional_field(description, "check_elements")) {
    parameter.compared_dtypes = parameter.accepted_dtypes & ~dtypes_field(description, "plain_dtypes");
  }
  parameter.min_size = static_cast<uint64_t>(as_integer(attribute(description, "min_size").get()));
  parameter.has_extent = flag_field(description, "has_extent");
  parameter.takes_read_only = flag_field(description, "takes_read_only");
  parameter.size = size_field(description, "size");
  parameter.align = size_field(description, "align");
  parameter.rank = size_field(description, "rank");
  parameter.element_size = size_field(description, "element_size");
  parameter.is_written = flag_field(description, "is_written");
  parameter.takes_stream = flag_field(description, "takes_stream");
  parameter.takes_text = flag_field(description, "takes_text");
  parameter.is_reference = flag_field(description, "is_reference");
  parameter.has_fields = attribute(description, "fields").get() != Py_None;
  parameter.owner = size_field(description, "owner");
  parameter.offset = size_field(description, "offset");
  parameter.bit_offset = static_cast<uint8_t>(size_field(description, "bit_offset"));
  parameter.bit_size = static_cast<uint8_t>(size_field(description, "bit_size"));
  return parameter;
}

Thunk thunk_field(PyObject* object, const char* field) {
  return reinterpret_cast<Thunk>(as_address(attribute(object, field).get()));
}

PythonParameter read_details(PyObject* description) {
  PythonParameter details;
  details.name = attribute(description, "name");
  details.convert = optional_field(description, "convert");
  details.write_back = optional_field(description, "write_back");
  details.check_elements = optional_field(description, "check_elements");
  if (details.check_elements) details.fitting_elements = own(PySet_New(nullptr));
  if (optional_field(description, "fields")) details.fields = list_field(description, "fields", as_size);
  if (const Ref bytes = optional_field(description, "default_bytes")) {
    details.default_bytes.emplace(PyBytes_AS_STRING(bytes.get()), PyBytes_GET_SIZE(bytes.get()));
  }
  details.default_thunk = thunk_field(description, "default_thunk");
  details.may_be_left_out = flag_field(description, "may_be_left_out");
  return details;
}

Plan read_plan(PyObject* description) {
  const DeviceTable& table = table_of(attribute(description, "platform").get());
  const auto entry_kind = enum_field<EntryKind>(description, "entry_kind", kEntryKindNames);
  const Parameter result = read_parameter(attribute(description, "result").get());
  const Thunk thunk = thunk_field(description, "thunk");
  return Plan(table, entry_kind, result, list_field(description, "parameters", read_parameter),
              list_field(description, "fields", read_parameter), thunk);
}

// `loader` is the `load_kernel` of a plan. The caller must hold the GIL.
LoadedKernel call_loader(PyObject* loader, int device, unsigned long long context_id) {
  const Untraced untraced;
  const Ref loaded = own(parking_at_exit([&] { return PyObject_CallFunction(loader, "iK", device, context_id); }));
  unsigned long long function;
  Extent unit;
  if (!PyArg_ParseTuple(loaded.get(), "K(III)", &function, &unit[0], &unit[1], &unit[2])) throw PythonError{};
  return {reinterpret_cast<void*>(function), unit};
}

}  // namespace

PythonPlan::PythonPlan(PyObject* description)
    : Plan(read_plan(description)),
      kernel([this](int device, unsigned long long context_id) {
        return call_loader(load_kernel.get(), device, context_id);
      }),
      signature(attribute(description, "signature")),
      platform(attribute(description, "platform")),
      status_error(attribute(description, "status_error")),
      enter_device(optional_field(platform.get(), "enter_device")),
      load_kernel(attribute(description, "load_kernel")),
      wrap_result(optional_field(description, "wrap_result")),
      refine(optional_field(description, "refine")),
      mirror(optional_field(description, "mirror")) {
  for (const char* field : {"parameters", "fields"}) {
    for (const Ref& item : items_of(attribute(description, field).get())) details.push_back(read_details(item.get()));
  }
}

int PythonPlan::traverse(visitproc visit, void* arg) const {
  Py_VISIT(status_error.get());
  Py_VISIT(enter_device.get());
  Py_VISIT(load_kernel.get());
  Py_VISIT(wrap_result.get());
  Py_VISIT(refine.get());
  Py_VISIT(mirror.get());
  for (const PythonParameter& parameter : details) {
    Py_VISIT(parameter.convert.get());
    Py_VISIT(parameter.check_elements.get());
  }
  return replaced ? replaced->traverse(visit, arg) : 0;
}

const DeviceTable& table_of(PyObject* platform) {
  return *static_cast<const DeviceTable*>(as_address(attribute(platform, "table").get()));
}

}  // namespace kilnjit
