"""A GPU's fault has no address. The stand-in makes the one access that a kernel named `touch` is told to make."""

import pytest

import kilnjit as kj
from tests.fakes.cuda import on_device

SOURCE = "__global__ void touch(const int* a, const int* b, int* c, int which, long index, int value) {}"
READ, SAME_VALUE, OTHER_VALUE = -1, 0, 7


@pytest.mark.parametrize(
    ("access", "message"),
    [
        ((1, 100, READ), "read past the end of 'b' (100 elements)"),
        ((0, -1, READ), "read before the start of 'a' (100 elements)"),
        ((2, 103, OTHER_VALUE), "wrote past the end of 'c' (100 elements), first at element 103"),
        ((1, 5, OTHER_VALUE), "wrote to the const array 'b' (100 elements), first at element 5"),
        ((1, 5, SAME_VALUE), "wrote to the const array 'b' (100 elements)"),
        ((1, -(2**31), READ), "read far before the start of 'b' (100 elements)"),
        ((2, 2**32 - 1, OTHER_VALUE), "wrote far past the end of 'c' (100 elements)"),
        ((2, 2**33, READ), "faulted with CUDA_ERROR_ILLEGAL_ADDRESS (700): the stand-in says no"),
        ((2, 99, OTHER_VALUE), None),
    ],
)
def test_the_array_behind_a_fault_is_found(driver, monkeypatch, access, message):
    monkeypatch.setenv("LD_LIBRARY_PATH", driver.folder)
    arrays = [on_device(100, "int32") for _ in range(3)]
    checked = kj.check(kj.inline(SOURCE, "cuda").kernel(), *arrays, *access, grid=1, block=1)
    assert [finding.message for finding in checked.findings] == ([f"touch {message}"] if message else [])
    assert driver.events("launch") == []
