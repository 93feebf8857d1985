"""The arrays of torch, NumPy and DLPack producers, and the fallbacks for reading them."""

import pytest
import torch

import kilnjit as kj
from tests.call.echo import ones, refused
from tests.fakes.cuda import DeviceArray
from tests.helpers import run


def test_lazy_torch_views_are_refused(lib):
    z = torch.tensor([1 + 2j, 3 + 4j])
    for function, view in (
        (lib.of_complex64, z.conj()),
        (lib.out, kj.strided(z.conj().imag)),
        (lib.out, z.conj().imag[:1]),
    ):
        with refused("lazily conjugated or negated"):
            function(view)
    assert lib.out(kj.strided(z.imag)) == z.data_ptr() + 4


def test_torch_tensors_without_plain_memory_are_refused(lib):
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        fake = torch.ones(4)
    for tensor in (torch.ones(4, device="meta"), torch.ones(4).to_sparse(), fake, torch._efficientzerotensor(4)):
        with refused("cannot be passed"):
            lib.out(tensor)


def test_parameters_subclasses_and_inference_tensors_pass(lib):
    class Mine(torch.Tensor):
        pass

    with torch.inference_mode():
        frozen = torch.ones(4)
    for tensor in (
        torch.nn.Parameter(torch.ones(4)),
        torch.ones(4, requires_grad=True) * 2,
        torch.ones(4).as_subclass(Mine),
        frozen,
    ):
        with torch.no_grad():
            assert lib.out(tensor) == tensor.data_ptr()


def test_a_torch_without_the_dlpack_table_is_still_right():
    code = """
        import torch
        if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            del torch.Tensor.__dlpack_c_exchange_api__
        f = kj.inline("float first(const float* x) { return *x; }").first
        torch.set_grad_enabled(False)
        print(f(torch.nn.Parameter(torch.arange(4.0))[2:]))
        for wrong in torch.ones(4).double(), torch.ones(4)[::2], torch.tensor([1j]).conj().imag, torch.ones(1, device="meta"):
            try:
                f(wrong)
            except kj.ArgumentError:
                print("refused")
    """
    assert run(code).split() == ["2.0", *["refused"] * 4]


def test_a_producer_from_before_dlpack_1_is_read(lib):
    class Old(DeviceArray):
        def __dlpack__(self, stream=None):
            return super().__dlpack__(stream)

    x = Old(ones(), kind=1)
    assert lib.out(x) == x.address


@pytest.mark.parametrize("fault", ["", "del torch.Tensor.__dlpack_c_exchange_api__", "torch.UntypedStorage._cdata = 8"])
def test_tensors_whose_memory_is_not_their_value_are_refused_on_every_path(fault):
    """Without the table, or if the test of torch's layout fails, tensors are read in Python."""
    code = f"""
        import torch
        if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            torch.Tensor.__dlpack_c_exchange_api__ = None
        {fault}
        lib = kj.inline(sys.argv[1])
        def freed(size):
            whole = torch.ones(100)
            view = whole[10:20]
            whole.untyped_storage().resize_(size)
            return view
        def attempt(x):
            for call in (lambda: lib.first(x), lambda: lib.first(kj.strided(x)), lambda: lib.of_tensor(x)):
                try:
                    print(call())
                except kj.ArgumentError:
                    print("refused")
            return x
        attempt(freed(80))
        for x in (freed(0), freed(79), torch._neg_view(torch.ones(2)), torch._efficientzerotensor(8)[2:]):
            attempt(x)
        torch.func.functionalize(lambda x: attempt(x[1:]))(torch.ones(3))
    """
    source = """#include <kilnjit/tensor.h>
        float first(const float* x) { return *x; }
        float of_tensor(kilnjit::Tensor<const float, 1> x) { return x(0); }"""
    assert run(code, source).split() == ["1.0"] * 3 + ["refused"] * 15


def test_a_numpy_whose_arrays_are_laid_out_otherwise_is_read_as_buffers():
    code = """
        import array, numpy
        from kilnjit._call import exporters as arrays
        class Other(array.array):
            dtype = None
        classify = arrays.classify
        arrays.classify = lambda kind, has_buffer: (classify(kind, has_buffer)[0], Other("f", [0]))
        first = kj.inline("float first(const float* x) { return *x; }").first
        print(first(numpy.full(2, 3, "float32")))
        try:
            first(numpy.ones(2))
        except kj.ArgumentError:
            print("refused")
    """
    assert run(code).split() == ["3.0", "refused"]
