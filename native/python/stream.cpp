#include "python/stream.h"

#include "core/driver.h"
#include "python/read_array.h"
#include "python/refusal.h"
#include "python/torch_api.h"
#include "python/untraced.h"

namespace kilnjit {
namespace {

void* handle_from(PyObject* integer) {
  const unsigned long long handle = PyLong_AsUnsignedLongLong(integer);
  if (PyErr_Occurred()) refuse_with_exception("stream");
  return reinterpret_cast<void*>(handle);
}

// Asks kilnjit.arrays once for a function from a device to its current stream, then calls only that.
void* ask(PyObject*& getter, const char* framework, int device) {
  if (!getter)
    getter = checked(PyObject_CallFunction(imported("kilnjit._call.exporters", "stream_getter").get(), "s", framework));
  return stream_handle(own(PyObject_CallOneArg(getter, own(PyLong_FromLong(device)).get())).get());
}

void* torch_stream(int device) {
  static PyObject* getter = nullptr;
  void* stream = nullptr;
  if (!torch_api) return ask(getter, "torch", device);
  if (torch_api->current_stream(dlpack::kCuda, device, &stream) != 0) throw PythonError{};
  return stream;
}

void* cupy_stream(int device) {
  static PyObject* getter = nullptr;
  return ask(getter, "cupy", device);
}

bool is_imported(PyObject* name) { return PyDict_GetItem(PyImport_GetModuleDict(), name) != nullptr; }

// torch has no stream but the default before it starts CUDA, and asking would start it.
bool torch_uses_cuda() {
  static PyObject *module = intern("torch.cuda"), *getter = nullptr;
  if (!getter) {
    if (!is_imported(module)) return false;
    const Untraced untraced;
    Ref answer = own(PyObject_CallNoArgs(imported("kilnjit._call.exporters", "torch_started_getter").get()));
    if (answer.get() == Py_None) return false;
    getter = answer.release();
  }
  return own(PyObject_CallNoArgs(getter)).get() == Py_True;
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
  if (exporter == Exporter::stream) {
    // torch's and CuPy's attributes come first: they run no Python code, as the protocol's method may.
    static PyObject *of_torch = intern("cuda_stream"), *of_cupy = intern("ptr"), *of_npu = intern("npu_stream"),
                    *protocol = intern("__cuda_stream__");
    for (PyObject* name : {of_torch, of_cupy, of_npu})
      if (const Ref handle = optional_attribute(object, name)) return handle_from(handle.get());
    if (const Ref method = optional_attribute(object, protocol)) {
      const Ref answer = own(PyObject_CallNoArgs(method.get()));
      return handle_from(own(PySequence_GetItem(answer.get(), 1)).get());
    }
    if (PyNumber_Check(object)) return handle_from(own(PyNumber_Long(object)).get());  // cuda.bindings
    const Untraced untraced;
    return handle_from(
        own(PyObject_CallOneArg(imported("kilnjit._call.exporters", "torch_stream_handle").get(), object)).get());
  }
  refuse("stream");
}

void* current_stream(FrameworkSet present, int device) {
  const bool torch = present & bit(Framework::torch), cupy = present & bit(Framework::cupy);
  if (torch) {
    void* stream = torch_stream(device);
    if (cupy && cupy_stream(device) != stream) refuse("two_streams");
    return stream;
  }
  if (cupy) return cupy_stream(device);
  static PyObject* cupy_module = intern("cupy.cuda");
  if (void* stream = torch_uses_cuda() ? torch_stream(device) : nullptr) return stream;
  return is_imported(cupy_module) ? cupy_stream(device) : nullptr;
}

bool is_current_stream(void* stream, FrameworkSet present, int device) {
  if ((present & bit(Framework::torch)) && torch_stream(device) != stream) return false;
  return !(present & bit(Framework::cupy)) || cupy_stream(device) == stream;
}

bool is_framework_capturing() {
  try {
    return graph_being_captured(current_stream(0, -1)) != nullptr;
  } catch (const PythonError&) {  // CuPy has been imported, but cannot use a device.
    take_exception();
    return false;
  } catch (const DriverUnavailable&) {
    return false;
  }
}

void wait_for_stream(void* stream) {
  const WithoutGil without_gil;
  check(driver().synchronize_stream(stream), "waiting for a stream");
}

}  // namespace kilnjit
