"""Random structs are given by their fields, and C++ reports what it has received."""

import random
from typing import NamedTuple

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import CUDA_COMPILERS, HOST_COMPILERS

INTEGERS = {
    "signed char": (8, True),
    "unsigned char": (8, False),
    "short": (16, True),
    "unsigned short": (16, False),
    "int": (32, True),
    "unsigned": (32, False),
    "long long": (64, True),
    "unsigned long long": (64, False),
}
ENUM = "enum Level { low = -3, high = 70000 };\n"


class Member(NamedTuple):
    name: str
    type: "str | Struct"
    bits: int = 0
    shape: tuple = ()
    initial: int | None = None


class Struct(NamedTuple):
    name: str
    members: list  # Those of the bases come first.


class Generator:
    def __init__(self, seed, is_c):
        self.random = random.Random(seed)
        self.is_c = is_c
        self.structs = []
        self.text = ENUM
        self.names = (f"m{number}" for number in range(10**6))

    def add_struct(self):
        choose = self.random
        small = [struct for struct in self.structs if len(list(leaves(struct, ""))) < 30]
        bases = []
        if not self.is_c:
            for base in choose.sample(small, min(len(small), choose.choice([0, 0, 1, 2]))):
                taken = {member.name for other in bases for member in other.members}
                if taken.isdisjoint(member.name for member in base.members):
                    bases.append(base)
        is_packed = not bases and choose.random() < 0.2
        own = [self.member([] if is_packed else small) for _ in range(choose.randint(1, 6))]
        struct = Struct(f"S{len(self.structs)}", [member for base in bases for member in base.members] + own)
        attribute = choose.choice(["", "", "__attribute__((aligned(64)))"])
        if is_packed:
            attribute = "__attribute__((packed))"
        inheritance = " : " + ", ".join(base.name for base in bases) if bases else ""
        body = " ".join(self.declaration(member, is_packed) for member in own)
        self.text += f"struct {attribute} {struct.name}{inheritance} {{ {body} }};\n"
        self.structs.append(struct)

    def member(self, structs):
        choose = self.random
        name = next(self.names)
        shape = choose.choice([(), (), (), (3,), (2, 2)])
        kind = choose.choice(["integer", "integer", "bits", "bits", "other", "struct"])
        if kind == "struct" and structs:
            return Member(name, choose.choice(structs), shape=shape[:1])
        if kind == "other":
            return Member(name, choose.choice(["float", "double", "const void*", "enum Level"]), shape=shape)
        type = choose.choice(list(INTEGERS))
        if kind == "bits":
            return Member(name, type, bits=choose.randint(1, INTEGERS[type][0]))
        if not self.is_c and choose.random() < 0.3:
            return Member(name, type, initial=choose.choice([0, 5]))
        return Member(name, type, shape=choose.choice([shape, shape, (17,)]))

    def declaration(self, member, is_packed):
        type = member.type if isinstance(member.type, str) else f"struct {member.type.name}"
        text = f"{type} {member.name}" + "".join(f"[{length}]" for length in member.shape)
        if member.bits:
            # NVIDIA's compilers and g++ disagree on what `int : 0` does in a packed struct.
            padding = self.random.choice(["", "", " unsigned : 3;", "" if is_packed else " int : 0;"])
            return f"{text} : {member.bits};{padding}"
        return f"{text};" if member.initial is None else f"{text} = {member.initial};"

    def value(self, struct, expected):
        """Return a random dict or tuple for a struct, and append what each leaf should hold to `expected`."""
        as_dict = self.random.random() < 0.7
        given = {}
        for member in struct.members:
            if as_dict and member.initial is not None and self.random.random() < 0.5:
                expected.append(member.initial)
            else:
                given[member.name] = self.array(member, member.shape, expected)
        if not as_dict:
            return tuple(given.values())
        return dict(self.random.sample(list(given.items()), len(given)))

    def array(self, member, shape, expected):
        if shape:
            return [self.array(member, shape[1:], expected) for _ in range(shape[0])]
        if isinstance(member.type, Struct):
            return self.value(member.type, expected)
        if member.type == "enum Level":
            name, number = self.random.choice([("low", -3), ("high", 70000)])
            expected.append(number)
            return name
        width, is_signed = INTEGERS.get(member.type, (20, False))
        width = member.bits or width
        lowest = -(1 << (width - 1)) if is_signed else 0
        highest = lowest + (1 << width) - 1
        number = self.random.choice([lowest, highest, self.random.randint(lowest, highest)])
        expected.append(number)
        return kj.pointer(number) if member.type == "const void*" else number

    def reporters(self):
        """Return functions that write each leaf of a struct into an array."""
        text = ""
        for struct in self.structs:
            writes = " ".join(f"*out++ = (long long){leaf};" for leaf in leaves(struct, "s"))
            text += f"void report_{struct.name}(struct {struct.name} s, long long* out) {{ {writes} }}\n"
        return text


def leaves(struct, path):
    for member in struct.members:
        for index in np.ndindex(member.shape):
            leaf = f"{path}.{member.name}" + "".join(f"[{number}]" for number in index)
            if isinstance(member.type, Struct):
                yield from leaves(member.type, leaf)
            else:
                yield leaf


def generate(seed, count, is_c=False):
    generator = Generator(seed, is_c)
    for _ in range(count):
        generator.add_struct()
    return generator


def check_received(report, given, expected):
    received = np.zeros(len(expected), "int64")
    report(given, received)
    assert received.view("uint64").tolist() == [number % 2**64 for number in expected]


def check_host(seed, count, lang, compiler):
    generator = generate(seed, count, is_c=lang == "c")
    lib = kj.inline(generator.text + generator.reporters(), lang, compiler=compiler)
    for struct in generator.structs * 3:
        expected = []
        check_received(lib[f"report_{struct.name}"], generator.value(struct, expected), expected)


def check_kernels(seed, count, compiler, driver):
    """The bytes that the driver gets are handed to host code that has the same structs."""
    generator = generate(seed, count)
    kernels = "".join(f"__global__ void take_{each.name}({each.name} s) {{}}\n" for each in generator.structs)
    device = kj.inline(generator.text + kernels, "cuda", compiler=compiler)
    host = kj.inline(generator.text + generator.reporters())
    for struct in generator.structs * 3:
        expected = []
        device.kernel(f"take_{struct.name}")(generator.value(struct, expected), grid=1, block=1)
        (packed,) = driver.launch()["arguments"]
        check_received(host[f"report_{struct.name}"], packed, expected)


@pytest.mark.parametrize("lang", ["c", "c++"])
@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_a_host_function_receives_each_field(lang, compiler):
    check_host(1, 14, lang, compiler)


@pytest.mark.parametrize(("compiler", "count"), list(zip(CUDA_COMPILERS, [20, 6], strict=True)))
def test_a_kernel_receives_each_field(compiler, count, driver):
    check_kernels(2, count, compiler, driver)
