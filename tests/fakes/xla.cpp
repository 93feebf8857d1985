// Calls an FFI handler as XLA's GPU back end does, with XLA's own header. It has one float32 input and one output.
#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace {

std::string last_error;

struct Context {
  void* stream;
  int device;
};

const Context& context_of(XLA_FFI_ExecutionContext* context) { return *reinterpret_cast<Context*>(context); }

}  // namespace

unsigned traits_of(void* handler) {
  XLA_FFI_Metadata metadata{};
  XLA_FFI_Metadata_Extension extension{{sizeof extension, XLA_FFI_Extension_Metadata, nullptr}, &metadata};
  XLA_FFI_CallFrame frame{};
  frame.extension_start = &extension.extension_base;
  reinterpret_cast<XLA_FFI_Handler*>(handler)(&frame);
  return metadata.traits;
}

// Returns the error's message, or an empty string.
std::string execute(void* handler, long key, std::vector<unsigned char> values, bool as_operand,
                    std::vector<long> shape, float* x, float* y, int device, long stream) {
  XLA_FFI_Api api{};
  api.struct_size = XLA_FFI_Api_STRUCT_SIZE;
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* args) {
    last_error = args->message;
    return reinterpret_cast<XLA_FFI_Error*>(&last_error);
  };
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = context_of(args->ctx).stream;
    return nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* args) -> XLA_FFI_Error* {
    args->device_ordinal = context_of(args->ctx).device;
    return nullptr;
  };

  const auto rank = static_cast<long>(shape.size());
  XLA_FFI_Buffer input{XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType_F32, x, rank, shape.data()};
  XLA_FFI_Buffer output{XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType_F32, y, rank, shape.data()};
  XLA_FFI_Scalar scalar{XLA_FFI_DataType_S64, &key};
  auto size = static_cast<long>(values.size());
  XLA_FFI_Buffer operand{XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType_U8, values.data(), 1, &size};
  XLA_FFI_ByteSpan text{reinterpret_cast<const char*>(values.data()), values.size()};
  void* items[] = {&input, &operand, &output, &scalar, &text};
  XLA_FFI_ArgType input_types[] = {XLA_FFI_ArgType_BUFFER, XLA_FFI_ArgType_BUFFER};
  XLA_FFI_RetType output_type = XLA_FFI_RetType_BUFFER;
  XLA_FFI_AttrType attribute_types[] = {XLA_FFI_AttrType_SCALAR, XLA_FFI_AttrType_STRING};
  Context context{reinterpret_cast<void*>(stream), device};

  XLA_FFI_CallFrame frame{};
  frame.api = &api;
  frame.ctx = reinterpret_cast<XLA_FFI_ExecutionContext*>(&context);
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, as_operand ? 2 : 1, input_types, &items[0]};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, 1, &output_type, &items[2]};
  frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, as_operand ? 1 : 2, attribute_types, nullptr, &items[3]};
  return reinterpret_cast<XLA_FFI_Handler*>(handler)(&frame) ? last_error : "";
}
