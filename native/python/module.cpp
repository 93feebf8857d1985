// Defines the module kilnjit._core. It links no CUDA, torch or NumPy library. The first launch opens the GPU driver.
#include "core/ascend/table.h"
#include "core/cuda/table.h"
#include "core/dtype.h"
#include "python/module_parts.h"
#include "python/stream.h"
#include "python/torch_api.h"

namespace kilnjit {
namespace {

PyObject* in_context(PyObject*, PyObject* args) {
  return guarded([&]() -> PyObject* {
    unsigned long long table;
    int device;
    PyObject* function;
    int for_loading = false;
    if (!PyArg_ParseTuple(args, "KiO|p", &table, &device, &function, &for_loading)) return nullptr;
    const ContextScope context(*reinterpret_cast<const DeviceTable*>(table), device, for_loading);
    return PyObject_CallFunction(function, "iK", context.device(), context.id());
  });
}

PyObject* stream_on_device(PyObject*, PyObject* device) {
  return guarded([&] {
    const int index = static_cast<int>(as_integer(device));
    return PyLong_FromVoidPtr(current_stream(cuda::table, kNoArrays, index));
  });
}

PyObject* dtype_of_format(PyObject*, PyObject* args) {
  const char* format;
  long itemsize;
  if (!PyArg_ParseTuple(args, "sl", &format, &itemsize)) return nullptr;
  return PyUnicode_FromString(name_of(dtype_from_format(format, itemsize)));
}

PyObject* has_direct_torch_reads(PyObject*, PyObject*) { return PyBool_FromLong(reads_torch_directly()); }

void add_table(PyObject* module, const char* name, const DeviceTable& table) {
  if (PyModule_AddIntConstant(module, name, reinterpret_cast<long>(&table)) < 0) throw PythonError{};
}

PyMethodDef functions[] = {
    {"reads_torch_directly", has_direct_torch_reads, METH_NOARGS, "Say whether kilnjit can read torch's C++ structs."},
    {"current_stream", stream_on_device, METH_O, "Return the stream that a launch with no arrays would use on a GPU."},
    {"dtype_of_format", dtype_of_format, METH_VARARGS, "Return the dtype of a buffer with this format and item size."},
    {"in_context", in_context, METH_VARARGS,
     "Call function(device, context id) in the GPU context that launches use, or with for_loading, that loads use."},
    {}};

PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "kilnjit._core",
    .m_doc = "kilnjit's native code, which checks, packs and runs calls.",
    .m_size = -1,
    .m_methods = functions,
    .m_slots = nullptr,
    .m_traverse = nullptr,
    .m_clear = nullptr,
    .m_free = nullptr,
};

}  // namespace
}  // namespace kilnjit

PyMODINIT_FUNC PyInit__core() {
  using namespace kilnjit;
  return guarded([] {
    Ref module = own(PyModule_Create(&definition));
    add_table(module.get(), "ASCEND_TABLE", ascend::table);
    add_table(module.get(), "CUDA_TABLE", cuda::table);
    add_markers(module.get());
    add_indexed(module.get());
    add_callable(module.get());
    add_step(module.get());
    add_op(module.get());
    add_autograd_gate(module.get());
    add_forwarder(module.get());
    add_by_kind(module.get());
    add_tensor_map(module.get());
    for (PyMethodDef* table :
         {argument_kinds_functions, callback_errors_functions, checking_functions, diversion_functions,
          elements_functions, inspection_functions, interception_functions, system_functions, xla_functions}) {
      add_functions(module.get(), table);
    }
    return module.release();
  });
}
