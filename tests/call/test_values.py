"""Numbers, text, streams and structs, against what C++ really receives."""

import ctypes
import decimal
import fractions
import math
import random
import struct
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

import kilnjit as kj
from tests.call.echo import PAIR, Pair, ones, refused
from tests.fakes.cuda import Stream


@pytest.mark.parametrize("name", ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"])
def test_integers_take_exactly_their_range(lib, name):
    echo, limits = lib[f"echo_{name}"], np.iinfo(name)
    for value in (limits.min, limits.max, True, np.dtype(name).type(limits.max), np.True_, np.uint8(5)):
        assert echo(value) == value and type(echo(value)) is int
    for value in (limits.min - 1, limits.max + 1, 10**5000):
        with refused(f"from {limits.min} to {limits.max}"):
            echo(value)
    for value in (1.0, np.float32(1), "1", None, np.array(1), torch.tensor(1), np.timedelta64(1, "s")):
        with refused("needs an integer"):
            echo(value)


def test_bools_and_enums_are_integers(lib):
    assert lib.echo_bool(1) is True and lib.echo_bool(np.False_) is False and lib.echo_mode(1) == 1
    for function, value in ((lib.echo_bool, 2), (lib.echo_bool, 1.0), (lib.echo_mode, 256)):
        with refused("'x' needs"):
            function(value)


def test_floats_take_any_real_number(lib):
    for value in (2, 2.0, np.int64(2), np.float16(2), fractions.Fraction(2), decimal.Decimal(2), ml_dtypes.bfloat16(2)):
        assert (
            lib.echo_float32(value) == lib.echo_float64(value) == lib.echo_long(value) == lib.echo_float16(value) == 2
        )
    assert lib.echo_float32(0.1) == np.float32(0.1) and lib.echo_float32(1e300) == math.inf
    for value in ("2", None, 2j, np.complex64(2), ones(1), torch.ones(()), np.str_("2"), b"2"):
        with refused("needs a real number"):
            lib.echo_float32(value)
    with refused("a double can hold"):
        lib.echo_float64(10**400)
    assert (lib.echo_complex64(1 + 2j), lib.echo_complex128(np.complex64(3j)), lib.echo_complex64(4)) == (1 + 2j, 3j, 4)


def test_half_types_round_as_numpy_and_torch_do(lib):
    rng = random.Random(1)
    edges = [
        0.0,
        -0.0,
        math.inf,
        65504,
        65519.9,
        65520,
        2**-24,
        2**-25,
        1.5 * 2**-24,
        1 + 2**-11,
        1 + 2**-8,
        3.4e38,
        1e-40,
    ]
    values = [
        float(np.float32(value)) for value in edges + [rng.gauss(0, 1) * 2 ** rng.randint(-30, 20) for _ in range(3000)]
    ]
    with warnings.catch_warnings(action="ignore"):
        for value in values:
            assert struct.pack("d", lib.echo_float16(value)) == struct.pack("d", np.float16(value))
            brain = torch.tensor(value, dtype=torch.bfloat16)
            assert lib.brain_bits(value) == brain.view(torch.uint16).item() and lib.echo_brain(value) == brain.item()
    assert math.isnan(lib.echo_float16(math.nan)) and math.isnan(lib.echo_brain(math.nan))


def test_const_references_are_values(lib):
    assert lib.by_reference(1, 2, Pair(0, 4), ones()) == 8
    with refused("'a' needs an integer"):
        lib.by_reference(1.5, 2, Pair(), ones())


def test_const_char_pointers_take_text(lib):
    assert (lib.length("héllo"), lib.length(b"abc"), lib.length(b""), lib.length(ctypes.c_char_p(b"ab"))) == (
        6,
        3,
        0,
        2,
    )
    assert lib.greeting() == "héllo"
    with refused("NUL"):
        lib.length("a\0b")
    with refused("needs an array"):
        lib.chars("text")


def test_streams_are_objects_handles_or_the_current_one(lib):
    assert [lib.stream_of(0, stream) for stream in (Stream(7), 7, ctypes.c_void_p(7), np.int64(7))] == [7] * 4
    assert lib.stream_of(0) == lib.stream_of(0, None) == lib.stream_of(0, kj.CURRENT_STREAM) == 0
    assert (lib.any(Stream(9)), lib.any(kj.CURRENT_STREAM)) == (9, 0)
    for wrong in (1.0, -1, ones(), "0"):
        with refused("'stream' needs a stream"):
            lib.stream_of(0, wrong)


def test_structs_go_by_value(lib):
    record = np.array([(1, 0.5)], PAIR)
    for value in (Pair(1, 0.5), record[0], record, struct.pack("id", 1, 0.5)):
        assert lib.sum(value) == 1.5
    assert struct.unpack("id", lib.make_pair(3)) == (3, 0.5)
    assert lib.last(1, bytes(4999) + b"\2", (ctypes.c_float * 4)(0, 0, 0, 4)) == 7
    with refused("exactly the 16 bytes of Pair, but got 12"):
        lib.sum(struct.pack("=id", 1, 0.5))
    for wrong in (None, np.complex128(1), ones(2, "float64")):
        with refused("a ctypes structure, a NumPy record or bytes"):
            lib.sum(wrong)


def test_a_numpy_scalar_is_a_number_although_it_may_export_dlpack():
    lib = kj.inline("int whole(int a) { return a; } float real(float a) { return a; } void set(float* x) { *x = 7; }")
    array = np.zeros(1, "float32")
    lib.set(kj.pointer(np.uint64(array.ctypes.data)))
    assert (lib.whole(np.int64(3)), lib.real(np.float32(1.5)), lib.whole(np.bool_(True)), array[0]) == (3, 1.5, 1, 7)
