"""Operators on the host, with NumPy's arrays and torch's tensors."""

import gc
import inspect
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import kilnjit as kj


def torch_array(values, dtype="float32"):
    return torch.from_numpy(np.array(values, dtype))


@pytest.fixture(params=["numpy", "torch"])
def array(request):
    return torch_array if request.param == "torch" else lambda values, dtype="float32": np.array(values, dtype)


def address(array):
    return np.asarray(array).ctypes.data


def refusal(call, *args, **keywords):
    with pytest.raises(kj.ArgumentError) as error:
        call(*args, **keywords)
    return str(error.value).partition("\n")[2].strip()


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "uint8"])
def test_the_output_has_the_framework_shape_and_dtype(add, array, dtype):
    x = array([[1, 2, 3], [4, 5, 6]], dtype)
    out = add(x, y=x)
    assert (type(out), out.dtype) == (type(x), x.dtype)
    assert out.tolist() == [[2, 4, 6], [8, 10, 12]]


def test_the_first_input_decides_the_framework(add):
    assert isinstance(add(np.ones(2, "float32"), torch.ones(2)), np.ndarray)
    assert isinstance(add(torch.ones(2), np.ones(2, "float32")), torch.Tensor)


def test_several_outputs_are_a_tuple_and_defaults_apply(rms, array):
    x, w = array(np.full((2, 3, 4), 2)), array([1, 2, 3, 4])
    y, rstd = rms(x, w)
    assert (tuple(y.shape), tuple(rstd.shape), np.asarray(rstd).dtype) == ((2, 3, 4), (2, 3), "float64")
    assert rstd[0, 0] == 1 / np.sqrt(4 + 1e-6)
    assert rms(x, w, 12.0)[1][0, 0] == rms(x, w, eps=12.0)[1][0, 0] == 0.25
    assert rms(w, w)[1].shape == ()


def test_a_caller_may_pass_an_output(add, rms, array):
    x, out = array([1, 2]), array([0, 0])
    assert add(x, x, out=out) is out
    assert out.tolist() == [2, 4]
    assert add(x, x, out=None).tolist() == [2, 4]
    assert rms(x, x, y=out)[0] is out
    assert "needs float32 elements, but got an int32" in refusal(add, x, x, out=array([0, 0], "int32"))
    assert refusal(rms, x, x, y=array([0, 0, 0])) == "y has 3 elements, but cols is 2, from x."


def test_with_no_outputs_the_result_is_the_functions(lib, axpy, array):
    x, y = array([1, 2]), array([10, 20])
    assert kj.op(lib.dot, "x[n], y[n]")(x, y) == 50
    assert axpy(x, y, 2.0) is None
    assert y.tolist() == [12, 24]


def test_a_zeroed_output_is_cleared_even_if_it_is_passed(lib, array):
    total = kj.op(lib.total, "x[n] -> sum[]", zeroed=["sum"])
    assert total(array([1, 2])).tolist() == 3
    assert total(array([1, 2]), sum=array(100)).tolist() == 3
    assert total(array([])).tolist() == 0


def test_a_bound_name_is_checked_against_its_parameters_range(lib):
    total = kj.op(lib.total, "x[n] -> sum[]", zeroed=["sum"])
    assert "'n' needs an integer from -128 to 127, but got the int 128" in refusal(total, np.ones(128, "float32"))


def test_a_shape_can_use_an_integer_that_the_caller_passes(lib, array):
    head = kj.op(lib.head, "in[n] -> out[k]", where=["k <= numel(in_)"])
    x = array([1, 2, 3])
    assert (head(x).tolist(), head(x, 3).tolist(), head(x, k=np.int64(1)).tolist()) == ([1, 2], [1, 2, 3], [1])
    assert head(in_=x, k=None).tolist() == [1, 2]
    assert refusal(head, x, 4) == "needs k <= numel(in_), but numel(in_) is 3, and k is 4."
    assert refusal(head, x, -1) == "out would have -1 elements for k, since k is -1."
    assert "needs an integer" in refusal(head, x, 1.5)


def test_each_refusal_of_a_shape_names_both_sides(lib, add, rms):
    def ones(*shape):
        return np.ones(shape, "float32")

    assert refusal(rms, ones(2, 64), ones(3)) == "w has 3 elements, but cols is 64, from x."
    assert refusal(rms, ones(4), ones(2, 2)) == "w has the shape (2, 2), of rank 2, but w[cols] has rank 1."
    assert refusal(rms, ones(), ones(1)) == "x has the shape (), of rank 0, but x[..., cols] has rank at least 1."
    assert refusal(add, ones(2, 3), ones(3, 2)) == "y has the leading dimensions (3, 2), but ... is (2, 3), from x."
    dot = kj.op(lib.dot, "y[2, n + 1], x[n]", where=["n % 2 == 0"])
    assert refusal(dot, ones(3, 3), ones(2)) == "y has 3 elements on axis 0, but it is declared with 2."
    assert refusal(dot, ones(2, 4), ones(2)) == "y has 4 elements on axis 1, but n + 1 is 3, since n is 2, from x."
    assert refusal(dot, ones(2, 4), ones(3)) == "needs n % 2 == 0, but n is 3, from x."


def test_wrong_arguments_are_named(add, axpy, rms):
    x = np.ones(2, "float32")
    assert refusal(add, x, x.astype("float64")) == "y has float64 elements, but T is float32, from x."
    assert refusal(axpy, x, x.astype("int32"), 1.0) == "argument 'y' needs float32 elements, but got int32 elements."
    assert refusal(add, x, [1, 2]) == "argument 'y' needs an array, but got the list [1, 2]."
    assert (
        refusal(add, x, None) == "argument 'y' needs an array, but got None. To allow that, write `?` after its shape."
    )
    assert refusal(add, x) == "argument 'y' is missing."
    assert refusal(axpy, x, x) == "argument 'a' is missing."
    assert refusal(add, x, x, x=x) == "argument 'x' was given twice."
    assert refusal(add, x, x, x) == "takes 2 arguments (x, y), but got 3. Pass an output by name, as in out=."
    assert refusal(rms, x, x, epss=1) == "has no parameter 'epss'. Did you mean 'eps'?"
    assert refusal(rms, x, x, cols=1) == "takes no cols=, since its declaration and its arrays decide that."
    assert "is read-only" in refusal(axpy, x, np.broadcast_to(x[0], 2), 1.0)


def test_strided_arrays_are_copied_in_and_back(add, axpy, array):
    x = array([[0, 1, 2], [3, 4, 5]])
    assert add(x.T, x.T).tolist() == [[0, 6], [2, 8], [4, 10]]
    axpy(x[:, 0], x[:, 2], 2.0)
    assert x.tolist() == [[0, 1, 2], [3, 4, 11]]
    add(x[:, 0], x[:, 0], out=x[:, 1])
    assert x.tolist() == [[0, 0, 2], [3, 6, 11]]


def test_an_array_is_not_copied_if_the_function_is_told_its_strides(lib, array):
    x = array(np.arange(12).reshape(3, 4))
    assert kj.op(lib.address_of, "x[m, n]")(x.T) == address(x)
    row_sums = kj.op(lib.row_sums, "x[rows, cols] -> sums[rows], address[]", values={"ld": "stride(x, 0)"})
    sums, seen = row_sums(x[::2, :2])
    assert (sums.tolist(), seen.item()) == ([1, 17], address(x))


def test_an_array_is_copied_if_a_stride_that_the_function_assumes_is_wrong(lib, array):
    x = array(np.arange(12).reshape(3, 4))
    row_sums = kj.op(lib.row_sums, "x[rows, cols] -> sums[rows], address[]", values={"ld": "stride(x, 0)"})
    assert row_sums(x.T)[0].tolist() == [12, 15, 18, 21]
    values = {"ld": "stride(x, -2)", "rows": "numel(sums)"}
    batched = kj.op(lib.row_sums, "x[..., cols] -> sums[...], address[]", values=values)
    y = array(np.arange(24).reshape(2, 3, 4))[:, :2]
    assert batched(y)[0].tolist() == y.sum(-1).tolist()


def test_a_stride_in_a_condition_alone_does_not_spare_the_copy(lib, array):
    values = {"n": "numel(x)"}
    affine = kj.op(lib.affine, "x[rows, cols] -> y[rows, cols]", values=values, where="stride(x, -1) == 1")
    x = array(np.arange(8).reshape(2, 4))
    assert affine(x[:, :2]).tolist() == [[0, 1], [4, 5]]
    assert refusal(affine, x.T) == "needs stride(x, -1) == 1, but stride(x, -1) is 4."


def test_a_view_that_is_passed_twice_is_copied_once(lib, array):
    x = array(np.ones(4))
    kj.op(lib.careless, "out[n], x[n], y[n]")(x[::2], x[::2], array([1, 2]))
    assert x.tolist() == [2, 1, 3, 1]


def test_an_overlap_that_would_lose_data_is_refused(lib, array):
    careless = kj.op(lib.careless, "out[m, k], x[m, k], y[m, k]", values={"n": "m * k"})
    x, wide = array([[1, 2], [3, 4]]), array(np.ones((2, 6)))
    assert "'out' may share memory with x" in refusal(careless, x, x.T, wide[:, :2])
    careless(wide[:, :2], wide[:, 2:4], wide[:, 4:])
    assert wide.tolist() == [[2, 2, 1, 1, 1, 1]] * 2
    affine = kj.op(lib.affine, "x[n] -> y[n]", zeroed="y")
    assert "'y' is cleared before the call, but may share memory with x" in refusal(affine, x[0], y=x[0])
    assert affine(x[:, 0], y=x[:, 1]).tolist() == [1, 3]


def test_no_overlap_of_random_views_is_missed(lib):
    rng = np.random.default_rng(3)
    memory = np.zeros(120, "float32")
    affine = kj.op(lib.affine, "x -> y[a, b]", values={"n": 0, "a": 3, "b": 2}, zeroed="y")
    accepted = 0
    for _ in range(2000):
        x, y = (
            np.lib.stride_tricks.as_strided(
                memory[rng.integers(40, 70) :], (3, 2), 4 * rng.choice([-12, -4, 1, 2, 3, 4, 12], 2)
            )
            for _ in range(2)
        )
        try:
            affine(x, y=y)
        except kj.ArgumentError:
            continue
        accepted += 1
        assert not np.shares_memory(x, y)
    assert accepted > 500


def test_const_in_the_shapes_says_that_an_input_is_only_read(lib):
    one, stretched = np.broadcast_to(np.float32(1), 2), torch.ones(1).expand(2)
    assert "write `const` before its name" in refusal(kj.op(lib.careless, "x[n], y[n] -> out[n]"), stretched, stretched)
    careless = kj.op(lib.careless, "const x[n], const y[n] -> out[n]")
    frozen = np.frombuffer(bytes(8), "float32")
    assert careless(one, frozen).tolist() == careless.bind(one, frozen)().tolist() == [1, 1]
    saved = torch.ones(2)
    careless(saved, stretched)
    assert saved._version == 0


def test_an_optional_input_is_checked_unless_it_is_none(lib, array):
    scale = kj.op(lib.scale, "x[n], bias[n]? -> y[n]", values={"negate": "numel(bias) == 0"})
    x = array([1, 2, 3, 4])
    assert [scale(x[:2], bias).tolist() for bias in (None, x[::2], None)] == [[-2, -4], [3, 7], [-2, -4]]
    assert refusal(scale, x, x[:1]) == "bias has 1 elements, but n is 4, from x."


def test_an_empty_call_still_runs_if_it_writes_another_argument(lib, array):
    count = array([7], "int32")
    kj.op(lib.counted, "x[n] -> y[n]")(array([]), count, upstream=count)
    assert count.tolist() == [1]


def test_dimensions_and_values_become_template_arguments(lib):
    fixed = kj.op(lib.fixed, "x[N] -> out[]", values={"NEGATE": "N > 2"}, where=["N < 5"])
    assert [fixed(np.ones(size, "float32")).item() for size in (2, 3, 2)] == [20, -30, 20]
    before = kj.stats().compiles
    assert "needs N < 5" in refusal(fixed, np.ones(9, "float32"))
    assert kj.stats().compiles == before


def test_a_variant_that_has_its_arguments_is_held_to_them(lib):
    fixed = kj.op(lib.fixed[2, False], "x[N] -> out[]")
    assert fixed(np.ones(2, "float32")) == 20
    assert refusal(fixed, np.ones(3, "float32")) == "x has 3 elements, but N is 2."


def test_values_can_be_constants_of_cpp_and_of_python(lib):
    values = {
        "N": "constant('kTile') * itemsize(x)",
        "MODE": "Mode::doubled",
        "size": "constant('sizeof(Tile<T, N>)') + itemsize(out)",
        "mode": "doubled",
        "options": {"offset": 9, "factor": 1.0},
        "text": "n + 1",
    }
    assert kj.op(lib.described, "x[n] -> out[6]", values=values)(np.ones(1, "int16")).tolist() == [6, 1, 20, 1, 9, 5]


def test_the_dtypes_pick_among_overloads(lib):
    twice = kj.op(lib.twice, "x[n] -> y[n]")
    assert twice(np.ones(1, "float32")).tolist() == [2]
    assert twice(np.ones(1, "int32")).tolist() == [-2]
    with pytest.raises(kj.ArgumentError, match="no overload of twice takes"):
        twice(np.ones(1))


def test_the_dtype_of_an_untyped_output_is_never_guessed(lib):
    size = {"size": "numel(x) * itemsize(x)"}
    x = np.array([1, 2], "float16")
    assert kj.op(lib.raw, "x[n] -> out[n]", values=size)(np.ones(2, "uint8")).dtype == "uint8"
    assert "Give its dtype in values=" in refusal(kj.op(lib.raw, "x[n] -> out[n]", values=size), x)
    declared = kj.op(lib.raw, "x[n] -> out[n]", values={**size, "x": np.float16, "out": np.float16})
    assert declared(x).tolist() == [1, 2]
    assert refusal(declared, np.ones(2)) == "argument 'x' needs float16 elements, but got float64 elements."
    narrowed = lib.raw.with_options(dtypes={"out": "float16"})
    assert kj.op(narrowed, "x[n] -> out[n]", values=size)(x).tolist() == [1, 2]


def test_empty_arrays_give_empty_outputs_and_call_nothing(scale, add, array):
    assert scale(array([]), factor=-1.0).tolist() == []
    assert tuple(add(array(np.ones((3, 0))), array(np.ones((3, 0)))).shape) == (3, 0)
    assert scale.bind(array([]), factor=-1.0)().tolist() == []
    with pytest.raises(kj.LaunchError, match="a negative factor"):
        scale(array([1]), factor=-1.0)


def test_a_step_repeats_the_copies_and_the_clearing(lib, axpy, array):
    x = array([[1, 2], [3, 4]])
    step = kj.op(lib.total, "x[n] -> sum[]", zeroed=["sum"]).bind(x[:, 0])
    assert isinstance(step, kj.Step)
    first = step()
    x[0, 0] = 10
    assert step() is first
    assert first.tolist() == 13
    step = axpy.bind(x[:, 0], x[:, 1], 1.0)
    step()
    step()
    assert x.tolist() == [[10, 22], [3, 10]]


def test_a_warm_call_runs_no_python_code(add, axpy, rms_backward, array):
    x = array([[1, 2], [3, 4]])
    arguments = [(add, x, x.T), (axpy, x[0], x[:, 1], 1.0), (rms_backward, x, x, x[0], array([1, 1], "float64"))]
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__") and isinstance(x, torch.Tensor):
        pytest.skip("Python reads the tensors of this torch")
    events = []
    for profile in (None, lambda frame, event, _: events.append(frame.f_code.co_name) if event == "call" else None):
        sys.setprofile(profile)
        for op, *args in arguments:
            op(*args)
        sys.setprofile(None)
    assert events == []


def test_calls_and_refusals_keep_no_reference(add, axpy, array):
    x, wrong = array([[1, 2], [3, 4]]), array([1, 2, 3])
    column = x[:, 0]
    arrays = (x, wrong, column)
    before = list(map(sys.getrefcount, arrays))
    for _ in range(20):
        add(x, x)
        axpy(column, column, 0.0)
        add.bind(x, x, out=x)
        refusal(add, x, wrong)
    gc.collect()  # The tracebacks of the refusals refer to the arrays.
    assert list(map(sys.getrefcount, arrays)) == before
    output = weakref.ref(add(x, x))
    assert output() is None


def test_a_tensor_that_needs_a_gradient_is_refused(lib, add):
    x, plain = torch.ones(2, requires_grad=True), torch.ones(2)
    assert "kilnjit.torch.custom_op" in refusal(add, plain, x)
    assert "'out' needs a gradient" in refusal(add, plain, plain, out=x)
    assert "'bias' needs a gradient" in refusal(kj.op(lib.scale, "x[n] -> y[n]"), plain, x)
    assert "needs a gradient" in refusal(add.bind, x, x)
    with forward_ad.dual_level():
        assert "needs a gradient" in refusal(add, plain, forward_ad.make_dual(plain, plain))
    with torch.no_grad():
        assert add(x, x).tolist() == [2, 2]
        step = add.bind(x, x)
    with pytest.raises(kj.ArgumentError, match="needs a gradient"):
        step()
    with pytest.raises(kj.ArgumentError, match="which a constant cannot have"):
        kj.op(lib.scale, "x[n] -> y[n]", values={"bias": x})


def test_an_argument_that_is_too_deep_to_search_for_tensors_is_refused(scale):
    circular = []
    circular.append(circular)
    with pytest.raises(kj.ArgumentError, match="nested more than 32 levels"):
        scale(np.ones(1, "float32"), circular)


def test_autograd_notices_a_write_to_a_saved_tensor(lib, add, axpy):
    def write_and_throw(x):
        with pytest.raises(kj.LaunchError):
            kj.op(lib.spoil, "x")(x)

    step = add.bind(torch.ones(2), torch.ones(2))
    writes = [lambda y: axpy(torch.ones(2), y, 1.0), lambda y: add(y.clone(), y.clone(), out=y), write_and_throw]
    for saved, write in (*((torch.ones(2), write) for write in writes), (step(), lambda _: step())):
        loss = (torch.ones(2, requires_grad=True) * saved).sum()
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        made = torch.ones(2)
        axpy(made, made, 1.0)
    assert made.tolist() == [2, 2]


def test_threads_can_make_the_first_calls_together(lib):
    add = kj.op(lib.add, "x[n], y[n] -> out[n]")
    results = {}

    def work(number):
        x = np.full(3, number, ["float32", "float64"][number % 2])
        results[number] = {add(x, x).sum() for _ in range(200)}

    threads = [threading.Thread(target=work, args=(number,)) for number in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: {6 * number} for number in range(6)}


def test_an_op_describes_itself(rms):
    assert str(inspect.signature(rms)) == "(x, w, eps: double = 1e-06, *, y=None, rstd=None)"
    assert repr(rms) == "<kilnjit.Op rms(x[..., cols], w[cols] -> y[..., cols], rstd[...])>"
