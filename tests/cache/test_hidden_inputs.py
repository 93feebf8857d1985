"""The clock, a compiler's own libraries and the variables of a wrapper all count."""

import subprocess
import sys
import warnings

import pytest

import kilnjit as kj
from tests.helpers import run, script, write


def result(source="int f() { return V; }", **options):
    function = kj.inline(source, **options).f
    return function.compile().cached, function()


@pytest.mark.parametrize(
    ("header", "expression", "macro"),
    [
        ("", "sizeof(__TIME__)", "__TIME__"),
        ("#define STAMP __DATE__\n#define BANNER STAMP", "sizeof(BANNER)", "__DATE__"),
        ("const char stamp[] = __TIMESTAMP__;", "sizeof(stamp)", "__TIMESTAMP__"),
    ],
)
def test_a_build_that_reads_the_clock_is_not_cached(project, cache, header, expression, macro):
    write(project, {"v.h": header})
    source = f'#include "v.h"\nint f() {{ return {expression} > 0; }}'
    with pytest.warns(RuntimeWarning, match=f"uses {macro}, and SOURCE_DATE_EPOCH is not set"):
        assert [result(source, include_dirs=[project]) for _ in range(2)] == [(False, 1), (False, 1)]


def test_a_mention_of_the_clock_that_is_not_used_is_cached(project, cache):
    write(project, {"v.h": "// __TIME__\n#define STAMP __DATE__"})
    source = '#include "v.h"\nint f() { return 1; }'
    assert [result(source, include_dirs=[project]) for _ in range(2)] == [(False, 1), (True, 1)]


def test_a_fixed_clock_is_cached(cache, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "7")
    assert [result("int f() { return __TIME__[7] - '0'; }") for _ in range(2)] == [(False, 7), (True, 7)]


def test_a_build_that_reads_the_clock_can_be_bundled(tmp_path, cache):
    source = "int f() { return sizeof(__TIME__); }"
    with warnings.catch_warnings(action="ignore"):
        kj.precompile([kj.inline(source).f], bundle=tmp_path / "f.kjb")
    env = {"KILNJIT_BUNDLE": tmp_path / "f.kjb", "KILNJIT_COMPILE": "forbid"}
    assert run(f"print(kj.inline({source!r}).f())", env=env) == "9"


@pytest.mark.parametrize(
    "line",
    [
        '. "$(dirname "$0")/flags.sh"',
        ". {folder}/flags.sh",
        "HERE=${{0%/*}}\n. $HERE/flags.sh",
        ". `echo {folder}`/flags.sh",
    ],
)
def test_a_variable_in_a_sourced_file_counts(project, cache, monkeypatch, line):
    write(project, {"flags.sh": "FLAGS=-DV=$WANTED\n"})
    wrapper = script(project / "cxx", line.format(folder=project) + '\nexec g++ $FLAGS "$@"')
    monkeypatch.setenv("CXX", str(wrapper))
    for value, cached in ((1, False), (2, False), (1, True)):
        monkeypatch.setenv("WANTED", str(value))
        assert result() == (cached, value)


def test_a_variable_that_a_python_wrapper_reads_counts(project, cache, monkeypatch):
    text = f'#!{sys.executable} -IS\nimport os, sys\nos.execvp("g++", ["g++", "-DV=" + os.environ["WANTED"], *sys.argv[1:]])'
    write(project, {"cxx": text}).chmod(0o755)
    monkeypatch.setenv("CXX", str(project / "cxx"))
    for value in (1, 2):
        monkeypatch.setenv("WANTED", str(value))
        assert result() == (False, value)


def test_a_shared_library_of_the_compiler_counts(project, cache, monkeypatch):
    driver = """
        #include <unistd.h>
        char* flag(void);
        int main(int count, char** words) {
          char* command[200] = {"g++", flag()};
          for (int at = 1; at < count; ++at) command[at + 1] = words[at];
          return execvp("g++", command);
        }
    """
    monkeypatch.setenv("CXX", str(project / "cxx"))
    for value in (1, 2):
        write(project, {"flag.c": f'char* flag(void) {{ return "-DV={value}"; }}', "cxx.c": driver})
        subprocess.run(["gcc", "-shared", "-fPIC", "flag.c", "-o", "libflag.so"], cwd=project, check=True)
        if value == 1:
            subprocess.run(
                ["gcc", "cxx.c", "-L.", "-lflag", f"-Wl,-rpath,{project}", "-o", "cxx"], cwd=project, check=True
            )
        assert [result() for _ in range(2)] == [(False, value), (True, value)]
