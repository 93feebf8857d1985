"""A callback lives for as long as C++ may sensibly call it, and its address never leads anywhere else."""

import collections
import gc
import shutil
import subprocess
import weakref

import pytest

import kilnjit as kj
from kilnjit._call import callbacks, stubs
from kilnjit._system.elf import Elf
from tests.helpers import run

SOURCE = """
#include <thread>
using Callback = int (*)(int);
static Callback stored[4];
void store(int slot, Callback f) { stored[slot] = f; }
int fire(int slot) { return stored[slot](1); }
int fire_in_thread(int slot) { int result; std::thread([&] { result = stored[slot](1); }).join(); return result; }
bool is_stored(int slot, Callback f) { return stored[slot] == f; }
int apply(Callback f) { return f(1); }
struct Hooks { Callback f; };
int apply_field(Hooks hooks) { return hooks.f(1); }
"""
MANY = 2 * callbacks.KEPT_BY_PARAMETER


class Batch:
    def method(self, x):
        return 7


class WithoutWeakReferences:
    __slots__ = ()

    def __call__(self, x):
        return 7


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, flags=["-pthread"])


def crowd_out(function, *arguments):
    for number in range(MANY):
        function(*arguments, lambda x, number=number: -number)
    gc.collect()


def test_what_a_lambda_refers_to_is_released(lib):
    def use():
        batch = Batch()
        assert lib.apply(lambda x: batch.method(x)) == 7
        return weakref.ref(batch)

    batches = [use() for _ in range(MANY)]
    assert sum(batch() is not None for batch in batches) == callbacks.KEPT_BY_PARAMETER


@pytest.mark.parametrize("make", [lambda: lambda x: 7, lambda: Batch().method, WithoutWeakReferences])
def test_a_stored_callback_outlives_those_of_other_functions(lib, make):
    lib.store(0, make())
    crowd_out(lib.apply)
    assert lib.fire(0) == 7


def test_a_stored_callback_outlives_its_function_object():
    lib = kj.inline(SOURCE, flags=["-pthread"])
    fire = lib.fire
    lib.store(0, lambda x: 7)
    del lib
    gc.collect()
    assert fire(0) == 7


def test_a_callback_lives_and_keeps_its_address_while_python_has_it(lib):
    batch = Batch()
    function = lambda x: 8  # noqa: E731
    lib.store(0, batch.method)
    lib.store(1, function)
    crowd_out(lib.store, 2)
    assert [lib.fire(0), lib.fire(1)] == [7, 8]
    assert lib.is_stored(0, batch.method)
    assert lib.is_stored(1, function)


@pytest.mark.parametrize("fire", ["fire", "fire_in_thread"])
def test_calling_a_dropped_callback_is_an_error(lib, fire):
    lib.store(0, lambda x: 7)
    crowd_out(lib.store, 1)
    with pytest.raises(kj.LaunchError, match=r"int \(\*\)\(int\) that Python has dropped.*Keep a reference"):
        lib[fire](0)
    assert lib[fire](1) == 1 - MANY


def test_a_step_keeps_its_callbacks(lib):
    hooks = {"f": lambda x: 8}
    steps = [lib.apply.bind(lambda x: 7), lib.apply_field.bind(hooks)]
    hooks.clear()
    crowd_out(lib.apply)
    crowd_out(lambda f: lib.apply_field((f,)))
    assert [step() for step in steps] == [7, 8]


def test_memory_files_and_mappings_stay_bounded():
    code = """
        lib = kj.inline("int (*first)(int); void keep(int (*f)(int)) { if (!first) first = f; } "
                        "int fire() { return first(0); } int apply(int (*f)(int)) { return f(1); }")
        def usage():
            pages = int(open("/proc/self/statm").read().split()[1])
            return pages * os.sysconf("SC_PAGESIZE"), len(os.listdir("/proc/self/fd")), len(open("/proc/self/maps").readlines())
        lib.keep(lambda x: 7)
        lib.apply(lambda x: 0)
        before = usage()
        for number in range(150_000):
            assert lib.apply(lambda x: number) == number
        memory, files, mappings = (after - earlier for after, earlier in zip(usage(), before))
        print(lib.fire(), memory < 4 << 20, files <= 1, mappings < 16)
    """
    assert run(code).split() == ["7", "True", "True", "True"]


@pytest.mark.parametrize(
    ("integers", "floats"), [(0, 0), (1, 1), (2, 0), (3, 0), (4, 0), (5, 9), (6, 0), (9, 7), (9, 9)]
)
def test_every_argument_arrives_however_many_registers_they_take(integers, floats):
    types = ["long double", *["long"] * integers, *["double"] * floats]
    values = list(range(1, len(types) + 1))
    source = f"double call(double (*f)({', '.join(types)})) {{ return f({', '.join(map(str, values))}); }}"
    seen = []
    assert kj.inline(source).call(lambda *arguments: seen.extend(arguments) or 0.5) == 0.5
    assert seen == values


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
@pytest.mark.parametrize(("is_float", "move"), [(False, "mov x3, x17"), (True, "fmov d3, x17")])
def test_the_stubs_for_arm_are_what_an_assembler_makes(tmp_path, is_float, move):
    text = f"""
        .globl page; .type page, %object; .size page, 40
        page: 1: {move}; ldr x16, 2f; br x16; .word 0; 2: .quad 0x123456789a; .quad 0
        adr x17, .; b 1b
    """
    command = ["clang", "--target=aarch64-linux-gnu", "-c", "-x", "assembler", "-", "-o", tmp_path / "page.o"]
    subprocess.run(command, input=text.encode(), check=True)
    elf = Elf((tmp_path / "page.o").read_bytes())
    (page,) = [symbol for symbol in elf.symbols if symbol.name == "page"]
    arm = stubs.PROCESSORS["aarch64"]
    assert arm.entry(0x123456789A, stubs.Register(is_float, 3)).ljust(32, b"\0") + arm.stub(32) == elf.value(page)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: {1: 7}, "get"),
        (lambda: [0, 7], "__getitem__"),
        (lambda: collections.deque([0, 7]), "__getitem__"),
        (WithoutWeakReferences, "__call__"),
    ],
)
def test_any_bound_method_lives_as_long_as_its_object(lib, make, name):
    owner = make()
    lib.store(0, getattr(owner, name))
    for _ in range(4 * MANY):
        lib.store(1, getattr(make(), name))
    gc.collect()
    assert lib.fire(0) == 7
    assert lib.is_stored(0, getattr(owner, name))


def test_the_object_of_a_builtin_method_is_released(lib):
    batch = Batch()
    reference = weakref.ref(batch)
    lib.apply({1: 7, 2: batch}.get)
    del batch
    for _ in range(4 * MANY):
        lib.apply({1: 7}.get)
    assert reference() is None
