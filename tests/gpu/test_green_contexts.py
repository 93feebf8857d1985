"""`sms` in green contexts on a real GPU."""

import contextlib
import ctypes
from typing import NamedTuple

import pytest
import torch

import kilnjit as kj
from kilnjit.torch import custom_op

pytestmark = pytest.mark.gpu

SOURCE = """
template <int SMS> __global__ void report(const float* x, int* seen, int count) {
  if (blockIdx.x == 0) seen[0] = SMS, seen[1] = count, seen[2] = gridDim.x;
}
__global__ void number(const float* x, int* blocks) { blocks[blockIdx.x] = blockIdx.x; }
"""
# These values come from cuda.h.
SM_RESOURCE = 1
DEFAULT_STREAM = 1
NON_BLOCKING = 1
SM_COUNT_OFFSET = 96


class Green(NamedTuple):
    context: ctypes.c_void_p
    stream: torch.cuda.Stream
    sms: int


def call(name, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def make_green_context(sms):
    """The context is never destroyed, since torch's allocator remembers its stream."""
    device = torch.zeros(1, device="cuda").device.index
    whole, part, rest = ((ctypes.c_uint64 * 128)() for _ in range(3))
    description, green, context, stream = (ctypes.c_void_p() for _ in range(4))
    call("cuDeviceGetDevResource", device, whole, SM_RESOURCE)
    call("cuDevSmResourceSplitByCount", part, ctypes.byref(ctypes.c_uint(1)), whole, rest, 0, sms)
    call("cuDevResourceGenerateDesc", ctypes.byref(description), part, 1)
    call("cuGreenCtxCreate", ctypes.byref(green), description, device, DEFAULT_STREAM)
    call("cuCtxFromGreenCtx", ctypes.byref(context), green)
    call("cuGreenCtxStreamCreate", ctypes.byref(stream), green, NON_BLOCKING, 0)
    given_sms = ctypes.c_uint.from_buffer(part, SM_COUNT_OFFSET).value
    return Green(context, torch.cuda.ExternalStream(stream.value), given_sms)


@contextlib.contextmanager
def current(green):
    torch.cuda.synchronize()
    call("cuCtxPushCurrent_v2", green.context)
    try:
        yield
        call("cuCtxSynchronize")
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@contextlib.contextmanager
def on_stream_of(green):
    torch.cuda.synchronize()
    with torch.cuda.stream(green.stream):
        yield
    green.stream.synchronize()


@pytest.fixture(scope="module")
def greens():
    made = [make_green_context(sms) for sms in (16, 32)]
    assert [green.sms for green in made] == [16, 32]
    return made


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, "cuda")


@pytest.fixture
def report(lib):
    return kj.op(lib.kernel("report"), "x[n] -> seen[3]", values={"SMS": "sms", "count": "sms"}, grid="sms", block=1)


@pytest.mark.parametrize("entered", [current, on_stream_of])
def test_sms_counts_the_multiprocessors_that_run_the_call(report, greens, entered):
    x, seen = torch.zeros(1, device="cuda"), torch.zeros(3, dtype=torch.int32, device="cuda")
    all_sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    for green in (*greens, greens[0]):
        with entered(green):
            report(x, seen=seen)
        assert seen.tolist() == [green.sms] * 3
        assert report(x).tolist() == [all_sms] * 3


def test_sms_can_be_used_while_a_graph_is_captured(report):
    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    wanted = report(x).tolist()
    with torch.cuda.graph(graph):
        seen = report(x)
    graph.replay()
    assert seen.tolist() == wanted


def test_a_compiled_graph_has_the_output_shape_of_its_green_context(lib, greens):
    op = kj.op(lib.kernel("number"), "x[n] -> blocks[sms]", grid="sms", block=1)
    operator, x = custom_op("kilnjit_green::number", op), torch.zeros(1, device="cuda")

    @torch.compile(backend="aot_eager", fullgraph=True)
    def model(x):
        blocks = operator(x)
        return blocks, len(blocks)

    with on_stream_of(greens[0]):
        blocks, count = model(x)
    assert (blocks.tolist(), count) == (list(range(16)), 16)
