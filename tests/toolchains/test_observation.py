"""Inputs are observed: whatever a program of the build read or sought counts, and an unseen build is not stored."""

import os
import shutil
import socket
import subprocess
import warnings

import pytest

import kilnjit as kj
from tests.helpers import HOST_COMPILERS, files_under, run, script, write

CALLS_G = 'extern "C" int g(); int f() { return g(); }'


def needs(program):
    """CI has every one of them, so a test is never skipped there."""
    return pytest.mark.skipif(not shutil.which(program) and not os.environ.get("CI"), reason=f"needs {program}")


def result(source, **options):
    function = kj.inline(source, **options).f
    return function.compile().cached, function()


def archive(folder, value, thin=False):
    write(folder, {"g.c": f"int g(void) {{ return {value}; }}"})
    subprocess.run(["gcc", "-fPIC", "-c", "g.c"], cwd=folder, check=True)
    subprocess.run(["ar", "rcsT" if thin else "rcs", "libgiven.a", "g.o"], cwd=folder, check=True)


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_a_file_that_the_assembler_reads_counts(project, cache, compiler):
    source = f'asm(".section .rodata\\nbyte: .incbin \\"{project}/byte\\"\\n.text");\nextern "C" __attribute__((visibility("hidden"))) const char byte[];\nint f() {{ return *byte; }}'
    for value in (1, 2):
        write(project, {"byte": bytes([value])})
        assert [result(source, compiler=compiler) for _ in range(2)] == [(False, value), (True, value)]


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_a_probe_that_macros_paste_together_counts(project, cache, compiler):
    source = "#define PASTE(a, b) a##b\n#define TEXT(a) #a\n#if PASTE(__has_, include)(TEXT(x.h))\nint f() { return 2; }\n#else\nint f() { return 1; }\n#endif"
    assert result(source, compiler=compiler, include_dirs=[project]) == (False, 1)
    write(project, {"x.h": ""})
    assert result(source, compiler=compiler, include_dirs=[project]) == (False, 2)


@pytest.mark.parametrize(
    "linker", [pytest.param(name, marks=needs(f"ld.{name}")) for name in ("bfd", "gold", "lld", "mold")]
)
@pytest.mark.parametrize("thin", [False, True])
def test_a_static_library_counts_under_every_linker(project, cache, linker, thin):
    flags = [f"-Wl,-L{project}/first", f"-L{project}/second", f"-fuse-ld={linker}", "-lgiven"]
    if linker != "bfd":  # The others take -L folders in another order, or before the rest.
        flags[0] = f"-L{project}/first"
    else:
        flags[1] = f"-Wl,-L{project}/second"
    (project / "first").mkdir()
    for value, folder in enumerate(("second", "second", "first")):
        archive(project / folder, value, thin)
        assert [result(CALLS_G, link_flags=flags) for _ in range(2)] == [(False, value), (True, value)]


def test_a_response_file_of_the_linker_counts(project, cache):
    source = 'extern "C" int g1() { return 1; } extern "C" int g2() { return 2; }\n' + CALLS_G
    for value in (1, 2):
        write(project, {"link.rsp": f"--defsym=g=g{value}"})
        assert result(source, link_flags=[f"-Wl,@{project}/link.rsp"]) == (False, value)


def test_a_compiler_proper_under_b_counts(project, cache):
    for value in (1, 2):
        script(project / "cc1plus", f'exec $(g++ -print-prog-name=cc1plus) -DV={value} "$@"')
        assert result("int f() { return V; }", flags=[f"-B{project}/"]) == (False, value)


def test_a_file_that_a_wrapper_reads_counts(project, cache):
    wrapper = script(project / "cxx", f'exec g++ $(cat {project}/flags) "$@"')
    for value in (1, 2):
        write(project, {"flags": f"-DV={value}"})
        assert [result("int f() { return V; }", compiler=wrapper) for _ in range(2)] == [(False, value), (True, value)]


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
@pytest.mark.parametrize("flag", ["-I{project}/{n}", "-DV={n}/1", "-Wl,--defsym=g=g{n}"])
@pytest.mark.parametrize("in_script", [False, True])
def test_any_flag_of_cxx_or_of_a_wrapper_counts(project, cache, monkeypatch, compiler, flag, in_script):
    source = 'extern "C" int g1() { return 1; } extern "C" int g2() { return 2; }\n' + CALLS_G
    if "defsym" not in flag:
        source = "#ifndef V\n#include <v.h>\n#endif\nint f() { return V; }"
    wrapper = script(project / "cxx", f'exec {compiler} $extra "$@"')
    for n in (1, 2):
        write(project, {f"{n}/v.h": f"#define V {n}"})
        extra = flag.format(project=project, n=n)
        monkeypatch.setenv("extra", extra)
        monkeypatch.setenv("CXX", str(wrapper) if in_script else f"{compiler} {extra}")
        assert [result(source) for _ in range(2)] == [(False, n), (True, n)]


def test_a_header_in_cxx_counts_even_if_it_is_named_like_a_temporary_file(project, cache, monkeypatch):
    for n in (1, 2):
        header = write(project, {f"{n}/ccommons.h": f"#define V {n}"})
        monkeypatch.setenv("CXX", f"g++ -include {header}")
        assert result("int f() { return V; }") == (False, n)


def run_with_sccache_retry(code, *arguments):
    """On a busy machine, the server of sccache 0.4 sometimes fails to start. It does so without kilnjit too."""
    try:
        return run(code, *arguments)
    except AssertionError as failure:
        if "Timed out waiting for server startup" not in str(failure):
            raise
    return run(code, *arguments)


@pytest.mark.parametrize("front", [pytest.param(name, marks=needs(name)) for name in ("ccache", "sccache")])
def test_a_compiler_cache_in_front_changes_nothing(project, tmp_path, cache, monkeypatch, front):
    for name, value in {"CXX": f"{front} g++", "CCACHE_DIR": tmp_path / "c", "SCCACHE_DIR": tmp_path / "s"}.items():
        monkeypatch.setenv(name, str(value))
    with socket.create_server(("127.0.0.1", 0)) as free:  # sccache starts a server of its own there.
        monkeypatch.setenv("SCCACHE_SERVER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("SCCACHE_IDLE_TIMEOUT", "5")
    probing = '#if __has_include("v.h")\n#include "v.h"\n#else\n#define V 0\n#endif\nint f() { return V; }'
    sources = [write(project, {"a.cpp": probing}), write(project, {"b.cpp": "int other() { return 0; }"})]
    code = "import warnings; warnings.simplefilter('ignore'); print(kj.load(sys.argv[1:]).f())"
    for value in (0, 1, 2):
        if value:
            write(project, {"v.h": f"#define V {value}"})
        assert [run_with_sccache_retry(code, *sources[:count]) for count in (1, 2)] == [str(value)] * 2


@pytest.mark.parametrize("how", ["cleared", "static"])
def test_a_build_that_cannot_be_seen_is_right_but_not_stored(project, cache, how):
    if how == "cleared":
        compiler = script(project / "cxx", 'unset LD_PRELOAD; exec g++ "$@"')
    else:
        text = f'#include <unistd.h>\nint main(int, char** v) {{ v[0] = (char*)"{shutil.which("g++")}"; return execv(v[0], v); }}'
        compiler = project / "cxx"
        subprocess.run(["g++", "-static", write(project, {"cxx.cpp": text}), "-o", compiler], check=True)
    source = '#include "v.h"\nint f() { return V; }'
    write(project, {"v.h": "#define V 1"})
    with pytest.warns(RuntimeWarning, match="is not cached"):
        assert result(source, compiler=compiler, include_dirs=[project]) == (False, 1)
    write(project, {"v.h": "#define V 2"})
    with warnings.catch_warnings(action="ignore"):
        assert result(source, compiler=compiler, include_dirs=[project]) == (False, 2)
    assert not files_under(cache / "entries")


def test_one_library_never_mixes_two_states_of_a_probe(project, cache):
    source = "#if __has_include(<x.h>)\n#define V 2\n#else\n#define V 1\n#endif\ntemplate <int N> int f() { return V; }"
    f = kj.inline(source, include_dirs=[project]).f
    assert f[0]() == 1
    write(project, {"x.h": ""})
    with pytest.raises(kj.LoadError, match=r"x\.h has changed"):
        f[1]()
