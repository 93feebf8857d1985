"""kj.check on the host: views, shared memory, structs, raw addresses, whole programs and captures."""

import json

import numpy as np
import pytest
import torch

import kilnjit as kj
from tests.helpers import cli, finish, run, start

SOURCE = """
#include <kilnjit/tensor.h>
#include <unistd.h>
#include <cstdlib>
#include <random>
#include <stdexcept>
void add(const float* x, const float* y, float* out, int n) { for (int i = 0; i < n; ++i) out[i] = x[i] + y[i]; }
void fill(float* out, int first, int n) { for (int i = first; i < n; ++i) out[i] = 1; }
char peek(const char* bytes, int at) { return ((volatile const char*)bytes)[at] * 0; }
void axpy(const float* x, float* y, int n) { for (int i = 0; i < n; ++i) y[i] += x[i]; }
void scale_rows(float* m, int rows, int cols, int ld) { for (int i = 0; i < rows * cols; ++i) m[i / cols * ld + i % cols] *= 2; }
void zero_dense(kilnjit::Tensor<float, 2> m) { for (int i = 0; i < m.shape[0] * m.shape[1]; ++i) m.data[i] = 0; }
float sum_dense(kilnjit::Tensor<const float, 1> v) { float sum = 0; for (int i = 0; i < v.shape[0]; ++i) sum += v.data[i]; return sum; }
struct Job { const float* in; float* out; int n; };
void copy(Job job) { for (int i = 0; i < job.n; ++i) job.out[i] = job.in[0]; }
float aligned_sum(const float* x, int n) {
  if ((unsigned long)x % 16) std::abort();
  float sum = 0;
  for (int i = 0; i < n; ++i) sum += x[i];
  return sum;
}
void jitter(float* out) { *out = 1 + std::random_device()() % 1000 * 1e-7f; }
void shuffle(int* out, int n) { std::random_device random; for (int i = 0; i < n; ++i) std::swap(out[i], out[random() % n]); }
unsigned noise() { return std::random_device()(); }
long address(const float* x) { return (long)x; }
void refuse(const float* x) { throw std::domain_error("no thanks"); }
void quit(float* x) { *x = 5; exit(0); }
template <int EXTRA> void ones(const float* x, float* y, int n) { for (int i = 0; i < n + EXTRA; ++i) y[i] = 1; }
"""


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, name="checked")


def floats(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


def named(checked):
    return [(finding.kind, finding.parameter, finding.element) for finding in checked.findings]


def test_a_finding_names_the_array_and_the_element_and_the_arguments_stay(lib):
    x, out = floats(2000), np.zeros(1000, "float32")
    checked = kj.check(lib.add, x, x, out, n=1001)
    assert not checked
    assert checked.findings[0].message == "add wrote past the end of 'out' (1,000 elements), first at element 1,000"
    assert not out.any()


@pytest.mark.parametrize("length", [0, 1, 3, 255, 256, 4095, 4096, 4097])
@pytest.mark.parametrize("offset", [0, 1])
def test_one_unused_byte_too_far_is_caught_at_any_length_and_alignment(lib, length, offset):
    data = np.zeros(length + offset, "int8")[offset:]
    assert named(kj.check(lib.peek, data, length)) == [("overrun", "bytes", length)]
    assert named(kj.check(lib.peek, data, -1)) == [("underrun", "bytes", -1)]
    assert not length or kj.check(lib.peek, data, length - 1)


def test_an_overrun_into_the_neighbouring_view_is_found(lib):
    x, out, _ = torch.zeros(3, 64)
    assert named(kj.check(lib.fill, out, 0, 65)) == [("overrun", "out", 64)]
    assert kj.check(lib.add, x, x, out, 64)


def test_arguments_that_share_memory(lib):
    x = floats(10)
    assert kj.check(lib.add, x, x, x, 10)
    assert kj.check(lib.axpy, x[1:], x[:-1], 9)
    assert named(kj.check(lib.axpy, x, x[:4], 5)) == [("const_written", "x", 4)]


def test_the_gaps_of_a_strided_array_are_not_its_own(lib):
    columns = floats(4, 8)[:, :5]
    assert kj.check(lib.scale_rows, kj.strided(columns), 4, 5, 8)
    assert "wrote between the elements of 'm' (4 x 5 elements)" in kj.check(lib.zero_dense, columns).findings[0].message
    assert "read between the elements of 'v'" in kj.check(lib.sum_dense, floats(8)[::2]).findings[0].message
    assert named(kj.check(lib.sum_dense, floats(8)[::-1])) == [("overrun", "v", 8)]
    assert kj.check(lib.zero_dense, floats(4, 5).T)


def test_an_array_in_a_struct(lib):
    assert named(kj.check(lib.copy, {"in": floats(1), "out": floats(3), "n": 4})) == [("overrun", "job.out", 3)]


def test_a_raw_address_is_followed_and_said_to_be_unchecked(lib):
    x, y = floats(8), floats(4)
    checked = kj.check(lib.axpy, kj.pointer(x.ctypes.data), y, 4)
    assert checked
    assert checked.unchecked == ("'x' is a raw address, whose extent is not known. Pass the array itself",)
    assert named(kj.check(lib.axpy, kj.pointer(x.ctypes.data), y, 5)) == [("overrun", "y", 4)]
    with pytest.raises(kj.CaptureError, match=r"cannot be checked.*x is a raw address"):
        kj.check(lib.axpy, kj.pointer(4096), y, 4)


def test_a_crash_is_no_finding_if_the_library_has_state_that_the_sandbox_lacks():
    lib = kj.inline("static int* table; void start() { table = new int(1); } int get() { return *table; }")
    lib.start()
    with pytest.raises(kj.CaptureError, match="variables start afresh"):
        kj.check(lib.get)


def test_a_call_may_rely_on_the_callers_alignment(lib):
    checked = kj.check(lib.aligned_sum, torch.ones(7), 7)
    assert checked
    assert "less aligned" in checked.unchecked[0]
    assert named(kj.check(lib.aligned_sum, torch.ones(7), 8)) == [("overrun", "x", None)]


def test_what_a_right_call_may_do_is_only_a_remark(lib):
    calls = {
        "the last 3 of the elements of 'out' (10 elements) are as they were": (lib.fill, -floats(10), 0, 7),
        "the same elements in another order": (lib.shuffle, np.arange(100, dtype="int32"), 100),
        "depends on the addresses": (lib.address, floats(1)),
    }
    for remark, call in calls.items():
        checked = kj.check(*call)
        assert checked, checked
        assert any(remark in text for text in checked.remarks), checked
    assert all(kj.check(lib.jitter, floats(1)) for _ in range(3))


def test_other_ways_to_fail(lib):
    assert named(kj.check(lib.noise)) == [("nondeterministic", None, None)]
    assert kj.check(lib.refuse, floats(1)).findings[0].message == "refuse failed: threw std::domain_error: no thanks"
    assert "ended its process with status 0" in kj.check(lib.quit, floats(1)).findings[0].message


def test_each_kind_of_callable(lib):
    x = floats(4)
    wrong = kj.op(lib.ones[1], "x[n] -> y[n]")
    assert named(kj.check(wrong, floats(8)[::2])) == [("overrun", "y", 4)]
    assert named(kj.check(wrong.bind(x))) == [("overrun", "y", 4)]
    assert named(kj.check(wrong, torch.ones(4, requires_grad=True))) == [("overrun", "y", 4)]
    assert named(kj.check(kj.op(lib.ones[-1], "x[n] -> y[n]"), x, y=np.ones(4, "float32"))) == [("unwritten", "y", 3)]
    assert "nothing runs" in kj.check(wrong, x[:0]).unchecked[0]
    (finding,) = kj.check(kj.op(lib.ones, "x[n] -> y[n]", tune={"EXTRA": [0, 1]}), x).findings
    assert finding.message.startswith("with EXTRA=1, ones wrote past")
    with pytest.raises(kj.ArgumentError, match="set KILNJIT_CHECK=1"):
        kj.check(lambda: None)
    with pytest.raises(kj.ArgumentError, match="needs float32"):
        kj.check(lib.fill, np.zeros(1), 0, 1)


def test_an_operator_with_jaxs_arrays(lib):
    jax = pytest.importorskip("jax")
    assert named(kj.check(kj.op(lib.ones[1], "x[n] -> y[n]"), jax.numpy.ones(4))) == [("overrun", "y", 4)]


PROGRAM = f"""
    import numpy as np
    lib = kj.inline({SOURCE!r}, name="checked")
    x, y = np.ones((2, 8), "float32")
    for _ in range(3):
        lib.axpy(x, y, 8)
    try:
        lib.refuse(x)
    except kj.LaunchError:
        print(y.sum(), flush=True)
    kj.op(lib.ones[int(sys.argv[1])], "x[n] -> y[n]")(x)
"""


def test_a_whole_program_is_checked_and_stops_at_its_first_finding(tmp_path):
    assert run(PROGRAM, 0, env={"KILNJIT_CHECK": "1"}) == "32.0"
    assert run(PROGRAM, -1, env={"KILNJIT_CHECK": "off"}) == "32.0"
    printed, errors = finish(start(PROGRAM, -1, env={"KILNJIT_CHECK": "1"}), status=1)
    assert printed == "32.0"
    assert "unwritten: ones did not write 1 of the elements of 'y' (8 elements), first element 7" in errors


def test_a_distinct_call_is_checked_only_once(tmp_path):
    program = """
        import numpy as np
        log = kj.inline('#include <cstdio>\\nvoid note(const char* path, int n, float) { FILE* f = fopen(path, "a"); fputc(48 + n, f); fclose(f); }').note
        for n, real in [(1, 0.5), (1, 0.25), (2, 0.5)]:
            log(sys.argv[1], n, real)
            open(sys.argv[1], "a").write(" ")
    """
    run(program, tmp_path / "runs", env={"KILNJIT_CHECK": "1"})
    assert [len(runs) > 1 for runs in (tmp_path / "runs").read_text().split()] == [True, False, True]


def test_the_command_checks_the_capture_of_a_call_that_was_stopped(tmp_path):
    finish(start(PROGRAM, 1, env={"KILNJIT_CHECK": "1", "KILNJIT_CAPTURE": tmp_path}), status=1)
    right, *_, wrong = sorted(tmp_path.glob("0*"))
    assert "no findings" in cli("check", right)
    report = json.loads(cli("check", wrong, "--json", status=1))
    assert [(item["kind"], item["parameter"], item["element"]) for item in report["findings"]] == [("overrun", "y", 8)]
    assert "needs a capture of a call on a GPU" in cli("check", right, "--sanitize", status=1)
    assert "is not a capture" in cli("check", tmp_path, status=1)


def test_right_code_that_depends_on_this_process_gets_no_finding():
    lib = kj.inline(
        "int width = 99; void narrow() { width = 8; } void fill(float* y) { for (int i = width; i--;) y[i] = 1; }"
    )
    lib.narrow()
    assert kj.check(lib.fill, floats(8))
    assert named(kj.check(lib.fill, floats(7))) == [("overrun", "y", 7)]
    table = np.array([4096], "uint64")
    with pytest.raises(kj.CaptureError, match=r"SIGSEGV.*raw address"):
        kj.check(kj.inline("int get(void* table) { return **(int**)table; }").get, kj.pointer(table.ctypes.data))


@pytest.mark.parametrize("comparison", ["<", ">"])
def test_an_extreme_that_starts_from_an_unset_output_is_found(comparison):
    source = f"void f(const float* x, float* y, int n) {{ while (n--) *y = *y {comparison} x[n] ? *y : x[n]; }}"
    assert named(kj.check(kj.op(kj.inline(source).f, "x[n] -> y[]"), floats(4)))[0][:2] == ("unwritten", "y")


COUNT = """
import numpy as np, kilnjit as kj
source = "void count(const int* x, int* bins) { if (*x < 0) throw 1; ++bins[*x]; }"
count = kj.op(kj.inline(source).count, "x[] -> bins[4]", zeroed="bins")
def attempt(x):
    try:
        count(x)
        return "ran"
    except kj.Error as error:
        return type(error).__name__
"""


@pytest.mark.parametrize(
    ("variable", "values", "expected"), [("1", [-1, 4], "LaunchError CheckError"), ("all", [0, 4], "ran CheckError")]
)
def test_a_call_is_checked_again_after_an_error_or_if_all_are_wanted(variable, values, expected):
    program = COUNT + f"print(*(attempt(np.array(x, 'int32')) for x in {values}))"
    assert run(program, env={"KILNJIT_CHECK": variable, "KILNJIT_CHECK_TIMEOUT": "9" * 12}) == expected


def test_jaxs_calls_are_checked_or_said_not_to_be():
    pytest.importorskip("jax")
    program = (
        COUNT
        + """
import jax, warnings
print(attempt(jax.numpy.array(4)))
with warnings.catch_warnings(record=True) as caught:
    jax.jit(count)(0)
print(caught[0].message)
"""
    )
    checked, traced = run(program, env={"KILNJIT_CHECK": "1"}).splitlines()
    assert checked == "CheckError"
    assert "not checked while JAX traces it" in traced


def test_a_variable_that_the_call_does_not_depend_on_hides_no_finding():
    lib = kj.inline("""
        int next_id() { static int last; return ++last; }
        int* table;
        void start() { table = new int; }
        void fill(float* y, int n) { static int calls; ++*(volatile int*)&calls; while (n--) y[n] = 1; }
    """)
    lib.next_id()
    lib.start()
    lib.fill(floats(4), 4)
    assert named(kj.check(lib.fill, floats(4), 5)) == [("overrun", "y", 4)]


def test_a_failed_assertion_is_quoted_and_printf_is_kept():
    lib = kj.inline('#include <cassert>\n#include <cstdio>\nvoid f(int n) { printf("n=%d", n); assert(n % 4 == 0); }')
    checked = kj.check(lib.f, 9)
    assert checked.findings[0].message == "f failed the assertion `n % 4 == 0` at inline.cpp:3"
    assert checked.log.startswith("n=9")
    assert repr(kj.check(lib.f, 8)).endswith("no findings\n  printed: n=8")
