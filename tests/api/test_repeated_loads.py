"""Loading one source again and again gives fresh variables each time, and does not fill the process."""

import gc
from pathlib import Path

import pytest

import kilnjit as kj
from kilnjit._variables import recycling

SOURCES = {
    "no variables": "int f() { return 1; }",
    "a counter": "long f() { static long count; return ++count; }",
    "a vector": "#include <vector>\nstatic std::vector<int> all; int f() { all.push_back(0); return all.size(); }",
    "an unused variable": "int unused; int f() { return 1; }",
}


def mapping_count():
    gc.collect()
    return len(Path("/proc/self/maps").read_text().splitlines())


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_loading_a_source_again_and_again_keeps_few_mappings(source):
    before = mapping_count()
    assert {kj.inline(source).f() for _ in range(300)} == {1}
    assert mapping_count() - before < 400  # Each load would add five.


def test_variants_that_share_a_variable_are_unloaded_together():
    def count_twice():
        lib = kj.inline("static int n; template <int N> int add() { return n += N; }")
        return lib.add[1](), lib.add[2]()

    before = mapping_count()
    assert {count_twice() for _ in range(100)} == {(1, 3)}
    gc.collect()
    count_twice()
    assert mapping_count() - before < 150


@pytest.mark.parametrize("result", ["int*", "long"])
def test_code_whose_address_was_returned_stays_loaded(result):
    source = f"static int n; {result} make(int to) {{ n = to; return ({result})&n; }}"
    addresses = []
    for value in range(20):
        addresses.append(kj.inline(source).make(value))
        gc.collect()
    read = kj.inline("int read(const int* p) { return *p; }").read
    assert [read(kj.pointer(address)) for address in addresses] == list(range(20))


def test_copies_that_cannot_be_unloaded_have_a_limit(monkeypatch):
    monkeypatch.setattr(recycling, "MAX_INSTANCES", 12)
    with pytest.raises(kj.LoadError, match="Load it once"):
        for _ in range(13):
            kj.inline("static int stuck; int* address() { return &stuck; }").address()


def test_a_kernel_that_is_loaded_again_and_again_has_one_module(driver):
    source = "__device__ float table[2] = {1, 2}; __global__ void again(float* x, int i) { *x = table[i]; }"
    for _ in range(5):
        kj.inline(source, "cuda").kernel()(None, 0, grid=1, block=1)
        gc.collect()
    assert len(driver.events("load")) == 1


def test_objects_are_destroyed_before_the_code_of_any_variant_is_unloaded():
    source = """
        #include <memory>
        #include <vector>
        struct Layer { virtual ~Layer() {} virtual int size() = 0; };
        template <int N> struct Sized : Layer { int size() override { return N; } };
        static std::vector<std::unique_ptr<Layer>> layers;
        template <int N> void add() { layers.push_back(std::make_unique<Sized<N>>()); }
        int total() { int sum = 0; for (auto& layer : layers) sum += layer->size(); return sum; }
    """
    for _ in range(20):
        lib = kj.inline(source)
        lib.add[1]()
        lib.add[2]()
        assert lib.total() == 3
        gc.collect()
