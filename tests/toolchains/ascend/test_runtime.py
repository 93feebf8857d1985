"""ACL, against a stand-in that is compiled with the makers' headers."""

import ctypes

import pytest

import kilnjit as kj
from kilnjit._devices.ascend import runtime
from tests import workloads
from tests.helpers import cli, run, write
from tests.toolchains.ascend.test_calls import KERNEL, USUAL

pytestmark = pytest.mark.ascend_sdk

PRELUDE = """
import ctypes
from kilnjit._devices.ascend import runtime
acl = runtime.acl()
"""


def test_prototypes_and_constants_are_the_makers():
    constants = {
        "ACL_ERROR_REPEAT_INITIALIZE": runtime.REPEAT_INITIALIZE,
        "ACL_DEVICE_INFO_AI_CORE_NUM": runtime.AI_CORE_NUM,
        "ACL_DEVICE_INFO_VECTOR_CORE_NUM": runtime.VECTOR_CORE_NUM,
        "ACL_MEMCPY_HOST_TO_DEVICE": runtime.HOST_TO_DEVICE,
        "ACL_MEMCPY_DEVICE_TO_HOST": runtime.DEVICE_TO_HOST,
        "ACL_MEM_MALLOC_HUGE_FIRST": runtime.MALLOC_HUGE_FIRST,
        "ACL_RT_BINARY_MAGIC_ELF_AICORE": runtime.MAGIC_ELF_AICORE,
        "ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE": runtime.MAGIC_ELF_VECTOR_CORE,
    }
    errors = ("INVALID_DEVICEID", "MEMORY_ALLOCATION", "AICORE_TIMEOUT", "AICORE_EXCEPTION")
    constants |= {f"ACL_ERROR_RT_{name}": code for name, code in zip(errors, runtime.MEANINGS, strict=True)}
    source = """
        #include <acl/acl.h>
        #include <acl/error_codes/rt_error_codes.h>
        #include <string>
        template <class T> std::string shape() { return (std::is_pointer_v<T> ? "*" : "") + std::to_string(sizeof(T)) + " "; }
        template <class... Types> const char* shapes(aclError (*)(Types...)) { return (new std::string((shape<Types>() + ...)))->c_str(); }
    """
    source += "".join(f"long of_{name}() {{ return {name}; }}\n" for name in constants)
    source += "".join(
        f"const char* of_{name}() {{ return shapes(decltype(&{name})()); }}\n" for name in runtime.Acl.PROTOTYPES
    )
    lib = kj.inline(source, include_dirs=workloads.folder("acl").parent)
    assert {name: lib[f"of_{name}"]() for name in constants} == constants
    for name, types in runtime.Acl.PROTOTYPES.items():
        pointers = (ctypes.c_void_p, ctypes.c_char_p, ctypes._Pointer)
        assert lib[f"of_{name}"]().split() == [
            "*" * issubclass(type, pointers) + str(ctypes.sizeof(type)) for type in types
        ]


def test_the_target_and_the_block_count_come_from_the_device(acl, project, call_log):
    code = """
        import torch, kilnjit.ascend
        from tests.fakes import npu
        torch.npu = npu.TorchNpu()
        function = kilnjit.ascend.jit_compile(sys.argv[1], block_dim="cores")
        for device in (0, 1):
            x = npu.on_npu(torch.zeros(4, dtype=torch.int64), device)
            function(x, x, x)
            print(x[0].item(), kilnjit.ascend.core_counts(device))
    """
    said = run(code, write(project, {"k.cpp": KERNEL + USUAL}), env={"STAND_IN_SOC": "Ascend950PR_9589"})
    assert said.splitlines() == ["20 Cores(cube=20, vector=40)", "24 Cores(cube=24, vector=48)"]
    assert "--npu-arch=dav-3510" in call_log.take("bisheng")[0]["words"]
    assert "2 x Ascend910B4 (dav-2201), with 20 cube and 40 vector cores" in cli("doctor")


def test_memory_goes_there_and_back_after_someone_else_has_started_acl(acl, toolkit):
    code = f"""
assert __import__("ctypes").CDLL(sys.argv[1]).aclInit(None) == 0
{PRELUDE}
acl.set_device(1)
address, data, back = acl.allocate(5), ctypes.create_string_buffer(b"hello"), ctypes.create_string_buffer(5)
acl.copy_in(address, ctypes.addressof(data), 5)
acl.synchronize(acl.create_stream())
acl.copy_out(ctypes.addressof(back), address, 5)
acl.free(address)
acl.free(acl.allocate(0))
print(back.raw)
"""
    assert run(code, toolkit / "lib64/libascendcl.so") == "b'hello'"


@pytest.mark.parametrize(
    ("failing", "step", "said"),
    [
        ("aclrtSynchronizeStream 507015", "acl.synchronize(0)", "507015: an AI core faulted"),
        ("aclrtSynchronizeStream 507014", "acl.synchronize(0)", "507014: an AI core timed out"),
        ("aclrtMalloc 207001", "acl.allocate(8)", "207001: the device is out of memory"),
        ("", "acl.set_device(2)", "107001: there is no such device"),
    ],
)
def test_each_error_is_explained(acl, failing, step, said):
    code = f"{PRELUDE}acl.set_device(0)\ntry:\n    {step}\nexcept kj.LaunchError as error:\n    print(error)"
    assert said in run(code, env={"STAND_IN_FAIL": failing})
