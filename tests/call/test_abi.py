"""The structures and constants that kilnjit declares itself, against their makers' headers."""

from pathlib import Path

import numpy as np
import pytest
import torch

import kilnjit as kj
from kilnjit._devices.cuda import driver
from tests.fakes.cuda import cuda_include
from tests.helpers import ROOT


def mismatches(headers, pairs, **options):
    """Those pairs of C++ constants that differ."""
    lines = [f"#include <{header}>" for header in ("cstddef", *headers)]
    body = "".join(
        f"out[{index}] = (long)({ours}) != (long)({theirs});\n" for index, (ours, theirs) in enumerate(pairs)
    )
    differs = np.ones(len(pairs), bool)
    kj.inline("\n".join(lines) + f"\nusing namespace kilnjit;\nvoid f(bool* out) {{ {body} }}", **options).f(differs)
    return [pair for pair, wrong in zip(pairs, differs, strict=True) if wrong]


def layout(ours, theirs, **fields):
    offsets = [(f"offsetof({ours}, {mine})", f"offsetof({theirs}, {other})") for mine, other in fields.items()]
    return [(f"sizeof({ours})", f"sizeof({theirs})"), *offsets]


def test_dlpack():
    names = "Cpu Cuda CudaHost ExtDev CudaManaged Int UInt Float Bfloat Complex Bool".split()
    spelled = {name: name.replace("Cpu", "CPU").replace("Cuda", "CUDA") for name in names}
    spelled |= {f"Float8{name}": f"Float8_{name.lower()}" for name in "E4m3fn E4m3fnuz E5m2 E5m2fnuz E8m0fnu".split()}
    same = {name: name for name in ("data", "ndim", "shape", "strides", "byte_offset")}
    pairs = [
        *((f"dlpack::k{ours}", f"kDL{theirs}") for ours, theirs in spelled.items()),
        ("dlpack::kReadOnly", "DLPACK_FLAG_BITMASK_READ_ONLY"),
        ("dlpack::kIsCopied", "DLPACK_FLAG_BITMASK_IS_COPIED"),
        ("0", "offsetof(DLManagedTensor, dl_tensor)"),
        *layout("dlpack::Tensor", "DLTensor", **same, device_type="device.device_type", device_id="device.device_id"),
        *layout("dlpack::Tensor", "DLTensor", code="dtype.code", bits="dtype.bits", lanes="dtype.lanes"),
        *layout(
            "dlpack::VersionedTensor",
            "DLManagedTensorVersioned",
            major="version.major",
            flags="flags",
            tensor="dl_tensor",
        ),
        *layout(
            "dlpack::ExchangeApi",
            "DLPackExchangeAPI",
            previous="header.prev_api",
            tensor_from_object="dltensor_from_py_object_no_sync",
            current_stream="current_work_stream",
        ),
    ]
    folders = [ROOT / "native/core", Path(torch.__file__).parent / "include"]
    assert mismatches(["dlpack_abi.h", "ATen/dlpack.h"], [*pairs, ("1", "2")], include_dirs=folders) == [("1", "2")]


def test_the_cuda_driver():
    types = {"U8": "UINT8", "U16": "UINT16", "U32": "UINT32", "I32": "INT32", "U64": "UINT64", "I64": "INT64"}
    types |= {"F16": "FLOAT16", "F32": "FLOAT32", "F64": "FLOAT64", "Bf16": "BFLOAT16", "Tf32": "TFLOAT32"}
    in_python = {
        "CU_DEVICE_ATTRIBUTE_": "COMPUTE_CAPABILITY_MAJOR COMPUTE_CAPABILITY_MINOR MAX_SHARED_MEMORY_PER_BLOCK_OPTIN "
        "MULTIPROCESSOR_COUNT L2_CACHE_SIZE MPS_ENABLED",
        "CU_FUNC_ATTRIBUTE_": "MAX_THREADS_PER_BLOCK SHARED_SIZE_BYTES NUM_REGS NON_PORTABLE_CLUSTER_SIZE_ALLOWED "
        "MAX_DYNAMIC_SHARED_SIZE_BYTES REQUIRED_CLUSTER_WIDTH REQUIRED_CLUSTER_HEIGHT REQUIRED_CLUSTER_DEPTH",
        "CU_STREAM_": "CAPTURE_MODE_RELAXED",
        "CUDA_": "ERROR_NO_BINARY_FOR_GPU ERROR_UNSUPPORTED_PTX_VERSION ERROR_INVALID_IMAGE ERROR_ILLEGAL_ADDRESS",
    }
    pairs = [
        *((f"cuda::kMap{ours}", f"CU_TENSOR_MAP_DATA_TYPE_{theirs}") for ours, theirs in types.items()),
        *((getattr(driver, name), prefix + name) for prefix, names in in_python.items() for name in names.split()),
        (driver.POINTER_DEVICE_ORDINAL, "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL"),
        ("cuda::kMaxDynamicSharedBytes", "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"),
        ("cuda::kNonPortableClusterSize", "CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED"),
        ("cuda::kNotReady", "CUDA_ERROR_NOT_READY"),
        ("cuda::kCaptureRelaxed", "CU_STREAM_CAPTURE_MODE_RELAXED"),
        ("cuda::kCaptureNone", "CU_STREAM_CAPTURE_STATUS_NONE"),
        ("cuda::kEventDisableTiming", "CU_EVENT_DISABLE_TIMING"),
        ("cuda::kNoDestructorSync", "CU_USER_OBJECT_NO_DESTRUCTOR_SYNC"),
        ("cuda::kMoveUserObject", "CU_GRAPH_USER_OBJECT_MOVE"),
        ("cuda::kDevicePointer", "CU_POINTER_ATTRIBUTE_DEVICE_POINTER"),
        ("cuda::kIsManaged", "CU_POINTER_ATTRIBUTE_IS_MANAGED"),
        ("cuda::kCooperative", "CU_LAUNCH_ATTRIBUTE_COOPERATIVE"),
        ("cuda::kClusterDimension", "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION"),
        ("cuda::kProgrammaticSerialization", "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"),
        ("alignof(cuda::TensorMap) % alignof(CUtensorMap)", "0"),
        *layout("cuda::TensorMap", "CUtensorMap"),
        *layout("cuda::LaunchAttribute", "CUlaunchAttribute", id="id", value="value"),
        *layout(
            "cuda::LaunchConfig", "CUlaunchConfig", grid="gridDimX", block="blockDimX", shared_bytes="sharedMemBytes"
        ),
        *layout(
            "cuda::LaunchConfig", "CUlaunchConfig", stream="hStream", attributes="attrs", attribute_count="numAttrs"
        ),
    ]
    assert not mismatches(["cuda/abi.h", "cuda.h"], pairs, include_dirs=[ROOT / "native/core", cuda_include()])


def test_xlas_ffi():
    jax = pytest.importorskip("jax")
    types = "Pred S8 S16 S32 S64 U8 U16 U32 U64 F16 F32 F64 C64 BF16 C128".split()
    types += "F8E5M2 F8E4M3FN F8E5M2FNUZ F8E4M3FNUZ F8E8M0FNU".split()
    frame = {"api": "api", "context": "ctx", "arguments": "args", "results": "rets", "attributes": "attrs"}
    functions = {"create_error": "Error_Create", "get_stream": "Stream_Get", "get_device": "DeviceOrdinal_Get"}
    fields = [
        *layout("xla::CallFrame", "XLA_FFI_CallFrame", **frame)[1:],
        *layout("xla::Api", "XLA_FFI_Api", **{ours: f"XLA_FFI_{theirs}" for ours, theirs in functions.items()})[1:],
        *layout("xla::Metadata", "XLA_FFI_Metadata", version="api_version", traits="traits")[1:],
    ]
    pairs = [
        *((f"xla::k{name}", f"XLA_FFI_DataType_{name.upper()}") for name in types),
        ("xla::kMajorVersion", "XLA_FFI_API_MAJOR"),
        ("xla::kMetadataExtension", "XLA_FFI_Extension_Metadata"),
        ("xla::kInvalidArgument", "XLA_FFI_Error_Code_INVALID_ARGUMENT"),
        ("xla::kScalarAttribute", "XLA_FFI_AttrType_SCALAR"),
        ("xla::kStringAttribute", "XLA_FFI_AttrType_STRING"),
        ("xla::kCommandBufferCompatible", "XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE"),
        *fields,
        *layout("xla::Version", "XLA_FFI_Api_Version", major="major_version", minor="minor_version"),
        *layout("xla::MetadataExtension", "XLA_FFI_Metadata_Extension", metadata="metadata"),
        *layout("xla::Buffer", "XLA_FFI_Buffer", dtype="dtype", data="data", rank="rank", shape="dims"),
        *layout("xla::ByteSpan", "XLA_FFI_ByteSpan", data="ptr", size="len"),
        *layout("xla::Scalar", "XLA_FFI_Scalar", dtype="dtype", value="value"),
        *layout("xla::Buffers", "XLA_FFI_Args", count="size", items="args"),
        *layout("xla::Buffers", "XLA_FFI_Rets", count="size", items="rets"),
        *layout("xla::Attributes", "XLA_FFI_Attrs", count="size", types="types", items="attrs"),
        *layout("xla::ErrorArguments", "XLA_FFI_Error_Create_Args", message="message", code="errc"),
        *layout("xla::Question<void*>", "XLA_FFI_Stream_Get_Args", context="ctx", answer="stream"),
        *layout("xla::Question<int>", "XLA_FFI_DeviceOrdinal_Get_Args", context="ctx", answer="device_ordinal"),
    ]
    folders = [ROOT / "native/core", jax.ffi.include_dir()]
    assert not mismatches(["xla_abi.h", "xla/ffi/api/c_api.h"], pairs, include_dirs=folders)
