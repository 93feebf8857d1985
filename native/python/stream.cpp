#include "python/stream.h"

#include "core/cuda/table.h"
#include "python/read_array.h"
#include "python/refusal.h"
#include "python/torch_api.h"

namespace kilnjit {
namespace {

void* handle_from(PyObject* integer) {
  const unsigned long long handle = PyLong_AsUnsignedLongLong(integer);
  if (PyErr_Occurred()) refuse_with_exception("stream");
  return reinterpret_cast<void*>(handle);
}

Ref ask_for_stream(PyObject*& getter, const char* framework, int device) {
  if (!getter) getter = call_imported(modules::kExporters, "stream_getter", "s", framework).release();
  const Ref device_index = own(PyLong_FromLong(device));
  return own(PyObject_CallOneArg(getter, device_index.get()));
}

void* torch_stream(int device) {
  static PyObject* getter = nullptr;
  if (!torch_api) return stream_handle(ask_for_stream(getter, "torch", device).get());
  void* stream = nullptr;
  if (torch_api->current_stream(dlpack::kCuda, device, &stream) != 0) throw PythonError{};
  return stream;
}

void* cupy_stream(int device) {
  static PyObject* getter = nullptr;
  static PyObject* const handle_name = intern("ptr");
  const Ref stream = ask_for_stream(getter, "cupy", device);
  const Ref handle = optional_attribute(stream.get(), handle_name);
  return stream_handle(handle ? handle.get() : stream.get());
}

bool is_imported(PyObject* name) { return PyDict_GetItem(PyImport_GetModuleDict(), name) != nullptr; }

// Says whether torch has initialised CUDA. Until then its stream is the default one, and asking torch for the stream
// would initialise CUDA.
bool torch_uses_cuda() {
  static PyObject* module = intern("torch.cuda");
  static PyObject* getter = nullptr;
  if (!getter) {
    if (!is_imported(module)) return false;
    Ref answer = call_imported(modules::kExporters, "torch_started_getter");
    if (answer.get() == Py_None) return false;
    getter = answer.release();
  }
  return own(PyObject_CallNoArgs(getter)).get() == Py_True;
}

// Returns the handle within a stream object of torch, CuPy, torch_npu, cuda.core or cuda.bindings.
void* handle_of_stream_object(PyObject* object) {
  // Try the attributes of torch, CuPy and torch_npu first. Unlike the __cuda_stream__ method, they run no Python code.
  static PyObject* const attributes[] = {intern("cuda_stream"), intern("ptr"), intern("npu_stream")};
  for (PyObject* name : attributes) {
    if (const Ref handle = optional_attribute(object, name)) return handle_from(handle.get());
  }
  static PyObject* protocol = intern("__cuda_stream__");
  if (const Ref method = optional_attribute(object, protocol)) {
    const Ref version_and_handle = own(PyObject_CallNoArgs(method.get()));
    const Ref handle = own(PySequence_GetItem(version_and_handle.get(), 1));
    return handle_from(handle.get());
  }
  // A stream of cuda.bindings converts to an int.
  if (PyNumber_Check(object)) return handle_from(own(PyNumber_Long(object)).get());
  return handle_from(call_imported(modules::kExporters, "torch_stream_handle", "(O)", object).get());
}

}  // namespace

void* stream_handle(PyObject* object) {
  if (PyLong_CheckExact(object)) return handle_from(object);
  const Exporter exporter = exporter_of(object);
  if (exporter == Exporter::integer) return handle_from(own(PyNumber_Index(object)).get());
  if (exporter == Exporter::handle) {
    ScopedHold hold;
    Array array;
    read_array(object, exporter, array, hold);
    return *reinterpret_cast<void**>(array.data);
  }
  if (exporter == Exporter::stream) return handle_of_stream_object(object);
  refuse("stream");
}

void* current_stream(const DeviceTable& table, FrameworkSet present, int device) {
  if (!table.has_framework_streams) return nullptr;
  const bool has_torch = present & bit(Framework::torch);
  const bool has_cupy = present & bit(Framework::cupy);
  if (has_torch) {
    void* stream = torch_stream(device);
    if (has_cupy && cupy_stream(device) != stream) refuse("two_streams");
    return stream;
  }
  if (has_cupy) return cupy_stream(device);
  if (torch_uses_cuda()) {
    if (void* stream = torch_stream(device)) return stream;
  }
  static PyObject* cupy_module = intern("cupy.cuda");
  return is_imported(cupy_module) ? cupy_stream(device) : nullptr;
}

bool is_current_stream(void* stream, FrameworkSet present, int device) {
  if ((present & bit(Framework::torch)) && torch_stream(device) != stream) return false;
  if ((present & bit(Framework::cupy)) && cupy_stream(device) != stream) return false;
  return true;
}

bool is_framework_capturing() {
  try {
    return cuda::table.is_recording(current_stream(cuda::table, kNoArrays, kAnyDevice));
  } catch (const PythonError&) {  // CuPy has been imported, but cannot use a device.
    take_exception();
    return false;
  } catch (const DeviceUnavailable&) {
    return false;
  }
}

void wait_for_stream(const DeviceTable& table, void* stream) {
  const WithoutGil without_gil;
  table.wait(stream);
}

}  // namespace kilnjit
