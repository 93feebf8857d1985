"""What the errors of `load` and `load_inline` say."""

import pytest

import kilnjit as kj
from kilnjit.torch import load_inline

pytestmark = pytest.mark.slow

LINES = ["int f(int x) {", "  int a = x + 1;", "  int b = a * oops;", "  int c = b + 2;", "  return c;", "}"]
SPELLINGS = {
    "one text": "\n".join(LINES),
    "a list": LINES,
    "CRLF and a byte order mark": "\ufeff" + "\r\n".join(LINES),
}


@pytest.fixture
def small_implicit_headers(project):
    """Return an include path on which torch's large headers are empty."""
    (project / "torch").mkdir()
    for name in ("extension.h", "types.h"):
        (project / "torch" / name).write_text("#pragma once\n")
    return [project]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("file", ["main.cpp", "cuda.cu"])
def test_an_error_quotes_the_line_that_is_wrong(small_implicit_headers, file, spelling):
    sources = [SPELLINGS[spelling]] if file == "main.cpp" else ["", SPELLINGS[spelling]]
    with pytest.raises(kj.CompileError) as caught:
        load_inline("wrong", *sources, extra_include_paths=small_implicit_headers, extra_cuda_cflags=["-arch=sm_80"])
    first, quoted, *_ = str(caught.value).splitlines()
    assert first.startswith(f"{file}:3: ")
    assert quoted.endswith("int b = a * oops;")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"cpp_sources": "int f(); int x = f();"}, r"its library with extra_ldflags=\["),
        ({"cpp_sources": "#include <cuda_not_there.h>"}, "with_cuda=True"),
        (
            {"cpp_sources": "", "cuda_sources": "int x;", "extra_cuda_cflags": ["-arch=sm_20"]},
            "Set TORCH_CUDA_ARCH_LIST",
        ),
        ({"cpp_sources": "", "cuda_sources": "int x;", "extra_cuda_cflags": ["-arch=new"]}, "extra_cuda_cflags has"),
    ],
)
def test_advice_names_what_load_inline_takes(arguments, advice):
    with pytest.raises(kj.Error, match=advice):
        load_inline("advised", **arguments, is_python_module=False, no_implicit_headers=True)
