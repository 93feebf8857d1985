"""A new user's usual slips, and what each is told."""

import json
import os
import pickle
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

import kilnjit as kj
from kilnjit._model import keywords, options
from kilnjit.torch import custom_op, load_inline
from tests.helpers import ROOT, cli, finish, script, start, write

SAXPY, ADD = ROOT / "examples/saxpy.cpp", ROOT / "examples/add.cu"


def add():
    return kj.load(ADD, arch=90).kernel("add")


@pytest.mark.parametrize(
    ("slip", "answer"),
    [
        (lambda: kj.load(SAXPY).sxapy(), r"no sxapy to call: .*[^?]\. The source defines saxpy\.$"),
        (lambda: kj.load(SAXPY).saxpy[1](), "saxpy is not a template"),
        (lambda: add()[1, 256].compile(), "template arguments do not fit"),
        (lambda: add()[np.float32, 256](None, None, None, 0, grid=1, blocks=1), "Did you mean 'block'"),
        (lambda: add()[np.float32, 256](None, None, None, 0, grid=1, shared_mem=1), "is smem="),
        (lambda: kj.precompile(kj.load(SAXPY)), "needs functions and kernels"),
        (lambda: pickle.dumps(kj.load(SAXPY).saxpy), "send other processes a function that calls it"),
        (lambda: kj.build(SAXPY, output="saxpy.so.1"), "Give the kind"),
        (lambda: kj.replay([ROOT]), "folder needs a path"),
        (lambda: load_inline("m", "", function=["f"]), "Did you mean 'functions'"),
        (lambda: custom_op("m::f", kj.load(SAXPY).saxpy, outputs={"y": torch.empty(3)}), "a new tensor at every call"),
        (lambda: custom_op("m::f", kj.load(SAXPY).saxpy, outputs=["y"]), "a new tensor at every call"),
    ],
)
def test_a_slip_is_an_argument_error_with_the_way_out(slip, answer):
    with pytest.raises(kj.ArgumentError, match=answer):
        slip()


def test_completion_lists_a_librarys_functions_and_no_earlier_typo():
    lib = kj.load(SAXPY)
    assert lib.sxapy and dir(lib) == ["kernel", "saxpy"]


def test_a_pattern_that_fits_no_call_warns_at_the_users_line(tmp_path):
    with pytest.warns(RuntimeWarning, match="There were calls of saxpy") as caught, kj.capture(tmp_path, match="sxapy"):
        kj.load(SAXPY).saxpy(1, None, None, 0)
    assert caught[0].filename == __file__


def test_a_bundle_that_cannot_serve_is_found_early(tmp_path):
    assert "nothing to bundle" in cli(
        "bundle", write(tmp_path, {"empty.jsonl": ""}), "-o", tmp_path / "k.kjb", status=1
    )
    with pytest.raises(kj.LoadError, match=r"k\.kjb cannot be read"):
        kj.add_bundle(tmp_path / "k.kjb")
    assert "k.kjb cannot be read" in cli("doctor", env={"KILNJIT_BUNDLE": tmp_path / "k.kjb"}, status=1)
    assert "allow, warn or forbid" in cli("doctor", env={"KILNJIT_COMPILE": "0"}, status=1)


def test_each_arch_on_the_command_line_counts():
    command = cli("build", ADD, "-o", "add.o", "--arch", 80, "--arch", 90, "--print-command")
    assert "code=sm_80" in command and "code=sm_90a" in command
    assert cli("--version") == f"kilnjit {kj.__version__}\n"


def test_a_namesake_in_another_folder_is_not_given_as_the_reason_for_a_build(project, cache):
    for number in (1, 2):
        kj.load(write(project, {f"{number}/f.cpp": f"int f() {{ return {number}; }}"})).f()
    assert [item["reason"] for item in json.loads(cli("cache", "why", "--json"))] == ["it is not in the cache"] * 2


TYPED = """
from typing import assert_type
import kilnjit as kj

lib = kj.load("add.cu", arch=90, include_dirs=["include"], defines={"N": 1})
add = lib.kernel("add")["float", 256].with_options(fast_math=True)
assert_type(lib.f["int"], kj.Function)
assert_type(add.bind(1, grid=(1, 2), block=32), kj.Step)
assert_type(add.compile().resources.registers, int)
assert_type(kj.tensor_map(None, box=(8, 8)), kj.TensorMap)
add(1, block=32)  # wrong
add.bind(1, grid=1)  # wrong
add.with_options(arhc=90)  # wrong
kj.inline("", defines=["N"])  # wrong
kj.tensor_map(None, box=8, oob_fill="one")  # wrong
"""


def test_a_type_checker_knows_the_native_callables_and_the_options(tmp_path):
    assert keywords.OptionKeywords.__optional_keys__ == set(options.NAMES)
    # Without site packages, torch's types need not be read.
    command = [sys.executable, "-m", "mypy", "--strict", "--no-site-packages", "--follow-imports=silent", "user.py"]
    write(tmp_path, {"user.py": TYPED})
    said = subprocess.run(command, cwd=tmp_path, env={"MYPYPATH": ROOT / "src"}, capture_output=True, text=True).stdout
    flagged = {int(line.split(":")[1]) for line in said.splitlines() if ": error:" in line}
    assert flagged == {number for number, line in enumerate(TYPED.splitlines(), 1) if "wrong" in line}, said


@pytest.mark.parametrize("item", ["-DA=1 -DB=2", "-I folder", "-Ione -Itwo", "-isystem a -O2"])
def test_two_flags_in_one_item_are_refused(item):
    with pytest.raises(kj.ArgumentError, match="take as one flag"):
        kj.inline("", flags=[item])
    kj.inline("", flags=["-DTEXT=a - 1", "-I/a folder", "-Xcompiler=-O2 -g"])


@pytest.mark.parametrize("value", ["0", "False", "off"])
def test_a_false_value_turns_a_feature_off_and_names_no_file(project, value):
    names = ("KILNJIT_CAPTURE", "KILNJIT_RECORD", "KILNJIT_BUNDLE", "KILNJIT_REMOTE")
    said = finish(start("print(kj.inline('int f() { return 1; }').f())", cwd=project, env=dict.fromkeys(names, value)))
    assert (said, [*project.iterdir()]) == (("1", ""), [])


def test_a_true_value_where_a_path_is_needed_gets_a_warning(project):
    _, errors = finish(start("kj.inline('void f() {}').f()", cwd=project, env={"KILNJIT_RECORD": "1"}))
    assert "KILNJIT_RECORD needs a path" in errors


def test_the_error_for_a_utf_16_header_names_the_file(project):
    write(project, {"v.h": "#define V 1".encode("utf-16")})
    with pytest.raises(kj.CompileError, match=rf"{project}/v\.h:1:"):
        kj.inline('#include "v.h"\nint f() { return V; }', include_dirs=[project]).f()


def test_a_utf_16_response_file_or_record_is_refused_by_name(project):
    write(project, {name: "#define V 1".encode("utf-16") for name in ("flags", "run.jsonl")})
    with pytest.raises(kj.ArgumentError, match=f"@{project}/flags cannot be read"):
        kj.inline("", flags=[f"@{project}/flags"])
    with pytest.raises(kj.LoadError, match=rf"{project}/run\.jsonl:1: this line is not part of a record"):
        kj.prebuild(project / "run.jsonl")


@pytest.mark.parametrize("head, is_kept", [(b"\xef\xbb\xbf", False), ('{"format": 1}'.encode("utf-16"), True)])
def test_a_run_adds_to_a_record_with_a_byte_order_mark_but_not_to_one_in_utf_16(project, head, is_kept):
    record = write(project, {"run.jsonl": head})
    finish(start("kj.inline('void f() {}').f()", env={"KILNJIT_RECORD": record}))
    assert record.read_bytes().startswith(head)
    assert (record.read_bytes() == head) == is_kept


def test_cr_line_ends_change_nothing_in_a_record_or_a_kernel(project, monkeypatch):
    monkeypatch.setenv("KILNJIT_RECORD", str(project / "run.jsonl"))
    write(
        project,
        {
            "v.h": "// One.\r#define V 1234\r",
            "k.cu": '// Two.\r#include "v.h"\r__global__ void k(int* x) { *x = V; }\r',
        },
    )
    assert "1234" in kj.load(project / "k.cu", arch=90).kernel("k").compile().ptx
    kj.inline("void f() {}").f()
    write(project, {"cr.jsonl": (project / "run.jsonl").read_bytes().replace(b"\n", b"\r")})
    assert kj.prebuild(project / "cr.jsonl").cached == 2


def test_a_deleted_working_folder_matters_only_to_relative_paths(project, cache, monkeypatch):
    monkeypatch.setenv("PATH", ".:" + os.environ["PATH"])
    monkeypatch.chdir(project)
    project.rmdir()
    assert kj.inline("int f() { return 1; }").f() == 1
    for use in (lambda: kj.load("a.cpp"), lambda: kj.inline("", flags=["-Iinclude"]), lambda: kj.prebuild("../a")):
        with pytest.raises(kj.ArgumentError, match="working folder has been deleted"):
            use()


def test_a_host_compiler_that_is_too_new_for_nvcc_gets_advice(project, cache):
    newer = script(project / "g++", 'exec g++ -U__GNUC__ -D__GNUC__=99 "$@"')
    with pytest.raises(kj.CompileError, match="too new for this nvcc"):
        kj.inline("void f() {}", "cuda", arch=90, flags=["-ccbin", newer]).f()


def test_a_compiler_without_bfloat16_is_explained():
    lib = kj.inline("""
        template <class T> void fill(T* x) {}
        #ifdef __BFLT16_MAX__
        bool has_bfloat16() { return true; }
        #else
        bool has_bfloat16() { return false; }
        #endif
    """)
    if lib.has_bfloat16():
        pytest.skip("needs a compiler that lacks bfloat16")
    with pytest.raises(kj.CompileError, match="bfloat16 needs at least g"):
        lib.fill["__bf16"].compile()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 has _Float16 only with SSE2")
def test_a_compiler_without_float16_names_those_that_have_it():
    lib = kj.inline("template <class T> void f(T* x) {}", flags=["-mno-sse2"])
    with pytest.raises(kj.CompileError, match=r"float16 needs at least g\+\+ 12 or clang 15"):
        lib.f(np.ones(1, "float16"))
