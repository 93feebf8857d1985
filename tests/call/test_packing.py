"""Seeded random signatures, against what C++ really receives."""

import random
import struct

import numpy as np
import pytest
import torch

import kilnjit as kj

NUMBERS = {
    "bool": "?", "int8_t": "b", "uint8_t": "B", "int16_t": "h", "uint16_t": "H", "int32_t": "i", "uint32_t": "I",
    "int64_t": "q", "uint64_t": "Q", "float": "f", "double": "d",
}  # fmt: skip
HEAD = """
#include <cstdint>
#include <cstring>
#include <kilnjit/tensor.h>
template <int N, int A> struct alignas(A) Blob { char bytes[N]; };
template <class... T> void echo(char* out, const T&... values) { ((memcpy(out, &values, sizeof values), out += sizeof values), ...); }
"""


def parameter(rng):
    """A C++ type, a value for it, and the bytes that must arrive."""
    kind = rng.choice(["number", "number", "pointer", "struct", "tensor"])
    if kind == "number":
        name, code = rng.choice(list(NUMBERS.items()))
        data = rng.choice([rng.randbytes(8), bytes(8), b"\xff" * 8, b"\x80" * 8])[: struct.calcsize(code)]
        value = rng.uniform(-1e6, 1e6) if code in "fd" else struct.unpack(code, data)[0]
        return rng.choice([name, f"const {name}&"]), value, struct.pack(code, value)
    if kind == "struct":
        align = rng.choice([1, 4, 16, 128])
        data = rng.randbytes(align * rng.randint(1, 20))
        return f"Blob<{len(data)}, {align}>", data, data
    array = np.zeros((5, 6), "float32")[rng.randrange(3) :]
    if kind == "pointer":
        return "float*", array, struct.pack("Q", array.ctypes.data)
    view = array[:: rng.choice([1, -1, 2]), rng.randrange(3) :: rng.choice([1, 2])]
    return (
        "kilnjit::Tensor<float, 2>",
        view,
        struct.pack("Q4q", view.ctypes.data, *view.shape, *(step // 4 for step in view.strides)),
    )


def test_every_argument_arrives_as_it_was_given_by_position_by_name_and_bound():
    rng = random.Random(0)
    cases = [[parameter(rng) for _ in range(rng.randint(1, 30))] for _ in range(40)]
    functions = (
        f"void f{number}(char* out, {', '.join(f'{type} p{at}' for at, (type, _, _) in enumerate(case))}) "
        f"{{ echo(out, {', '.join(f'p{at}' for at in range(len(case)))}); }}"
        for number, case in enumerate(cases)
    )
    lib = kj.inline(HEAD + "\n".join(functions), flags=["-O0", "-Wno-psabi"])
    for number, case in enumerate(cases):
        function, split = lib[f"f{number}"], rng.randint(0, len(case))
        values, expected = [value for _, value, _ in case], b"".join(data for _, _, data in case)
        named = dict(rng.sample([(f"p{at}", values[at]) for at in range(split, len(case))], len(case) - split))
        direct, bound = bytearray(len(expected)), bytearray(len(expected))
        function(direct, *values[:split], **named)
        function.bind(bound, *values)()
        assert direct == bound == expected


def test_a_torch_tensor_is_taken_exactly_when_its_memory_holds_what_the_parameter_expects():
    rng = random.Random(0)
    types = {torch.float32: "float", torch.int32: "int", torch.int16: "short", torch.complex64: "std::complex<float>"}
    lib = kj.inline("#include <complex>\ntemplate <class T> void* address(T* x) { return x; }")
    steps = [
        lambda x: x.mT if x.ndim > 1 else x,
        lambda x: x[..., :1],
        lambda x: x[1:],
        lambda x: x[:1],
        lambda x: x[::2],
        lambda x: x[None],
        lambda x: x.expand(2, *x.shape),
        lambda x: x.conj(),
        lambda x: x.imag if x.is_complex() else x,
    ]
    taken = 0
    for _ in range(3000):
        x = torch.zeros([rng.randint(1, 3) for _ in range(rng.randint(1, 3))], dtype=rng.choice([*types]))
        for step in rng.choices(steps, k=rng.randint(0, 4)):
            x = step(x)
        wanted = rng.choice([x.dtype, x.dtype, *types])
        address = lib.address[types[wanted]]
        if not x.numel():
            continue
        if x.dtype == wanted and x.is_contiguous() and not (x.is_conj() or x.is_neg()):
            assert address(x) == x.data_ptr()
            taken += 1
        else:
            with pytest.raises(kj.ArgumentError):
                address(x)
    assert 500 < taken < 1500
