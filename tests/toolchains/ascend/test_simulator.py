"""Unmodified NPU sources on PTO's own CPU simulator."""

import shutil

import numpy as np
import pytest
import torch

import kilnjit as kj
from kilnjit.ascend import compile_cpp, jit_compile, load_lib
from tests import docs, workloads
from tests.helpers import ROOT, write

pytestmark = [pytest.mark.ascend_sdk, pytest.mark.usefixtures("pto")]

CLANG = next(filter(shutil.which, (f"clang++-{version}" for version in range(16, 30))), None)
COMPILERS = ["g++", pytest.param(CLANG, marks=pytest.mark.skipif(not CLANG, reason="needs clang 16 or later"))]
EXAMPLES = ROOT / "examples/ascend"


WHICH_CORE = "#ifdef __DAV_CUBE__\nconstexpr bool kCube = true;\n#else\nconstexpr bool kCube = false;\n#endif"
FILL = """using namespace pto;
Tile<TileType::Vec, int, 1, 8> tile;
GlobalTensor<int, Shape<1, 1, 1, 1, 8>, Stride<8, 8, 8, 8, 1>> to(x + 8 * (2 * block_idx + get_subblockid()));
TASSIGN(tile, ADDRESS); TEXPANDS(tile, int(get_subblockdim()));"""


def simulated(body, before=""):
    source = f"#include <pto/pto-inst.hpp>\n{before}\n__global__ AICORE void k(__gm__ int* x) {{\n{body}\n}}\n"
    source += 'extern "C" void call_kernel(uint32_t blocks, int* x) { k<<<blocks, nullptr, nullptr>>>(x); }'
    return kj.inline(source, "ascend", name="k", arch="sim").call_kernel


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_add_matches_numpy_over_several_blocks(compiler):
    x, y = np.random.default_rng(0).standard_normal((2, 7 * 1024 + 48)).astype("float16")
    add = jit_compile(EXAMPLES / "add.cpp", arch="sim", compiler=compiler, dtypes={"x": np.float16})
    for blocks in (None, 1, 3):
        z = np.full(len(x) + 16, -1, "float16")
        add(x, y, z, block_dim=blocks)
        assert np.array_equal(z, np.r_[x + y, [-1] * 16])
    with pytest.raises(kj.ArgumentError, match="needs float16"):
        add(torch.zeros(16, dtype=torch.bfloat16), y, z)
    with pytest.raises(kj.LaunchError, match="1 to 65535 blocks"):
        add(x, y, z, block_dim=0)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_matrix_product_matches_numpy_over_several_blocks(compiler):
    rng = np.random.default_rng(1)
    a, b = rng.standard_normal((96, 128)).astype("float16"), rng.standard_normal((128, 64)).astype("float16")
    c = np.full((96, 64), np.nan, "float32")
    kj.load(EXAMPLES / "matmul.cpp", lang="ascend", arch="sim", compiler=compiler).call_kernel(
        4, None, a, b, c, 96, 64, 128
    )
    np.testing.assert_allclose(c, a.astype("float64") @ b.astype("float64"), rtol=1e-5, atol=1e-4)


def test_pto_kernels_run_as_operators():
    rng = np.random.default_rng(2)
    lib = kj.load(EXAMPLES / "add.cpp", lang="ascend", arch="sim")
    values = {"blockDim": "min(cdiv(N, 2048), 20)", "x": np.float16, "y": np.float16, "z": np.float16}
    add = kj.op(lib.call_kernel, "x[N], y[N] -> z[N]", values=values, where=["N % 16 == 0"])
    x, y = rng.standard_normal((2, 5 * 1024 + 48)).astype("float16")
    assert np.array_equal(add(x, y), x + y)
    assert add(torch.from_numpy(x), y[::-1]).tolist() == (x + y[::-1]).tolist()
    with pytest.raises(kj.ArgumentError, match="needs N % 16 == 0, but N is 17, from x"):
        add(x[:17], y[:17])


def test_a_simulator_library_is_known_as_one_and_takes_cpu_tensors():
    x, z = torch.arange(32, dtype=torch.float16), torch.empty(32, dtype=torch.float16)
    load_lib(compile_cpp(EXAMPLES / "add.cpp", arch="sim", compiler="g++"))(x, x, z)
    assert torch.equal(z, 2 * x)


def test_launches_in_headers_and_macros_halves_and_broken_constraints(project):
    header = """
        namespace demo {
        template <class T, bool kOn> __global__ AICORE void count(__gm__ T* x, T by) { x[block_idx] += kOn * by * get_block_num(); }
        }
        #define LAUNCH(kernel, ...) kernel<<<2, nullptr, stream>>>(__VA_ARGS__)
        __global__ AICORE void halves(__gm__ int* x) { const int block_idx = get_block_idx(); x[2 * block_idx + get_subblockid()] += 1; }
        __global__ AICORE void broken() { PTO_CPU_ASSERT(false); }
        inline void in_header(int* x, void* stream) { LAUNCH(halves, x); }
    """
    source = """\ufeff#include <pto/pto-inst.hpp>\r
        #include "acl/acl.h"
        #include "k's.h"
        // not<<<a, launch>>>()
        const char* launch(int* x, void* stream) {
          int once = 0;
          if (x) demo::count<int, (2 > 1)>
              <<<3, nullptr, stream>>>(x, ++once);
          in_header(x, stream);
          return "k<<<1>>>()";
        }
        int line() { return __builtin_LINE(); }
        void fail() { broken<<<1, nullptr, nullptr>>>(); }
    """
    lib = kj.load(write(project / "my 核", {"k.cpp": source, "k's.h": header}), lang="ascend", arch="sim")
    x = np.zeros(4, "int32")
    assert (lib.launch(x, None), x.tolist(), lib.line()) == ("k<<<1>>>()", [4, 4, 4, 1], 12)
    with pytest.raises(kj.LaunchError, match="PTO constraint"):
        lib.fail()


@pytest.mark.parametrize(
    ("before", "body", "match"),
    [
        ("", "const int i = block_idx;\n#if __CCE_AICORE__ == 310\nx[i] = 1;\n#endif", r"k\.cpp:6: its #if conditions leave k nothing"),
        ("#ifdef __DAV_C310__\n#define NEW\n#endif", "#ifdef NEW\nx[0] = 1;\n#else\n(void)x;\n#endif", "nothing to do"),
        ("", "#ifdef __DAV_C220_CUBE__\nx[0] = 1;\n#elif defined(__DAV_C220_VEC__)\nx[1] = 1;\n#endif", "different branches"),
        (WHICH_CORE, "if constexpr (kCube) x[0] = 1; else x[1] = 1;", "tells cube cores from vector cores"),
        ("", "x[0] = 1;\npto::SYNCALL();", "SYNCALL waits for other cores"),
        ("", "((bfloat16_t*)x)[0] = 1;", "bfloat16 as fp16"),
    ],
)  # fmt: skip
def test_what_would_be_silently_wrong_is_refused(before, body, match):
    with pytest.raises(kj.CompileError, match=match):
        simulated(body, before).compile()


def test_a_kernel_that_sends_the_cube_core_home_runs_as_the_vector_core():
    x = np.zeros(2, "int32")
    simulated("#ifdef __DAV_C220_CUBE__\nreturn;\n#endif\nx[block_idx] += 1;")(2, x)
    assert x.tolist() == [1, 1]


def test_a_constant_that_names_the_core_and_a_grid_that_counts_on_two_halves():
    x = np.zeros(32, "int32")
    before = f'#include "runtime/rt.h"\n#define ADDRESS 0\n{WHICH_CORE}'
    simulated(
        f"if constexpr (kCube) return;\nbool is_bfloat16 = false; set_atomic_none();\n{FILL} TSTORE(to, tile);", before
    )(2, x)
    assert x.tolist() == [2] * 32


@pytest.mark.parametrize(
    ("address", "end", "match"),
    [
        (0, "\n#ifdef MEMORY_BASE\nTSTORE(to, tile);\n#endif", "stored no tile"),
        (1 << 30, "TSTORE(to, tile);", "constraint was violated"),
    ],
)
def test_a_launch_that_stores_nothing_or_fails_an_assertion_is_an_error(address, end, match):
    with pytest.raises(kj.LaunchError, match=match):
        simulated(FILL + end, f"#define ADDRESS {address}")(1, np.zeros(16, "int32"))


def test_cube_work_is_never_done_twice_for_the_sake_of_the_second_half():
    body = "#ifdef __DAV_CUBE__\nx[2] += 1;\n#endif\n#ifdef __DAV_VEC__\nx[get_subblockid()] += 1;\n#endif"
    with pytest.raises(kj.LaunchError, match="two vector cores beside a cube core"):
        simulated(body)(1, np.zeros(3, "int32"))


def test_the_manuals_example_runs(tmp_path):
    docs.run_page("ascend", tmp_path)


def test_a_projects_own_pto_comes_first_and_one_that_cannot_be_edited_is_refused(project):
    own = shutil.copytree(workloads.folder("pto") / "include", project / "include")
    checks = own / "pto/common/type.hpp"
    checks.write_text(checks.read_text().replace("[PTO][CA]", "[reworded]"))
    with pytest.raises(kj.CompileError, match="words its checks in a way"):
        jit_compile(EXAMPLES / "add.cpp", arch="sim", include_dirs=[own])


def test_a_check_names_the_array_that_a_tile_overruns():
    add = kj.load(EXAMPLES / "add.cpp", lang="ascend", arch="sim").call_kernel
    x, y, z = np.ones((3, 2 * 2048), "uint8")
    assert kj.check(add, 2, None, x, y, z, 2048)
    (finding,) = kj.check(add, 2, None, x, y, z[:-32], 2048).findings
    assert (finding.kind, finding.parameter) == ("overrun", "z")
