"""`kilnjit cc` does what the compiler's command would do, through the cache."""

import os
import re
import sysconfig
from typing import NamedTuple

import pytest

from tests.helpers import HOST_COMPILERS, write
from tests.packages.programs import FORBID, execute, kilnjit, toolkit

FILES = {
    "my src/main.cpp": '#include <stdio.h>\n#include "near.h"\n#include <far.h>\nint main() { printf("%d %s", NEAR + FAR + GIVEN, __FILE__); }',
    "my src/near.h": "#define NEAR 1",
    "my $include#/far.h": "#define FAR 20",
}
COMPILE = ["-c", "my src/main.cpp", "-I", "my $include#", "-DGIVEN=300", "-O1", "-o", "main.o"]


@pytest.fixture(autouse=True)
def _in_project(project, monkeypatch):
    write(project, FILES)
    monkeypatch.chdir(project)


def cc(*command, env=None, **options):
    """Run a command that kilnjit must take itself, and return whether it compiled anything."""
    log = kilnjit("cc", *command, env={"KILNJIT_LOG": "info", **(env or {})}, **options).stderr
    assert "runs unchanged" not in log
    return "kilnjit: built " in log


def output_of(*objects):
    execute("g++", *objects, "-o", "program")
    return execute("./program").stdout


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_an_object_is_cached_until_a_header_changes(compiler, project, cache):
    assert cc(compiler, *COMPILE)
    assert output_of("main.o").startswith("321 ")
    first = (project / "main.o").read_bytes()

    (project / "main.o").unlink()
    assert not cc(compiler, *COMPILE, env=FORBID)
    assert (project / "main.o").read_bytes() == first

    write(project, {"my $include#/far.h": "#define FAR 50"})
    assert cc(compiler, *COMPILE)
    assert output_of("main.o").startswith("351 ")


def test_the_file_macro_names_the_source(project):
    cc("g++", *COMPILE)
    assert os.path.samefile(output_of("main.o").removeprefix("321 "), "my src/main.cpp")


@pytest.mark.parametrize("flags", [[], ["-O2"], ["-std=c++11", "-fPIC", "-fvisibility=hidden"], ["-xc"]], ids=str)
def test_no_flag_is_added_to_the_command(project, flags):
    write(project, {"plain.cpp": "#include <assert.h>\nint g;\nint f(int x) { return x * g + __STDC_HOSTED__; }"})

    def code():
        return execute("objdump", "-dr", "plain.o").stdout

    execute("g++", *flags, "-c", "plain.cpp")
    expected = code()
    (project / "plain.o").unlink()
    cc("g++", *flags, "-c", "plain.cpp")
    assert code() == expected


class Rules(NamedTuple):
    targets: str
    files: set[str]
    phony_files: set[str]


def rules_in(path):
    """Read a depfile. The files are given by their real paths."""
    first, *phony = filter(None, path.read_text().replace("\\\n", " ").splitlines())
    targets, _, files = first.partition(":")
    words = re.findall(r"(?:\\.|\S)+", files)
    assert {line.removesuffix(":") for line in phony} <= set(words)
    return Rules(targets.strip(), real_files(words), real_files(line.removesuffix(":") for line in phony))


def real_files(words):
    return {os.path.realpath(re.sub(r"\\(.)", r"\1", word).replace("$$", "$")) for word in words}


@pytest.mark.parametrize(
    "flags",
    [["-MD"], ["-MMD"], ["-MMD", "-MP"], ["-MD", "-MF", "main.d", "-MT", "a", "-MT", "b"], ["-MMD", "-MQ", "a $b"]],
    ids=" ".join,
)
def test_a_depfile_covers_the_compilers_own(project, flags):
    execute("g++", *COMPILE, *flags)
    expected = rules_in(project / "main.d")
    for _ in ("built", "cached"):
        (project / "main.d").unlink()
        cc("g++", *COMPILE, *flags)
        found = rules_in(project / "main.d")
        if "-MMD" in flags:
            assert found == expected
        else:
            assert found.targets == expected.targets
            assert found.files >= expected.files
            assert all(map(os.path.isfile, found.files))


def test_a_depfile_spells_a_header_as_make_knows_it(project):
    write(
        project,
        {"src/k.cpp": '#include "near.h"\n#include <made.h>', "src/near.h": "// Near.", "out/made.h": "// Made."},
    )
    cc("g++", "-Iout", "-c", "src/k.cpp", "-MMD")
    words = (project / "k.d").read_text().replace("\\\n", "").split()
    assert sorted(words) == ["k.o:", "out/made.h", "src/k.cpp", "src/near.h"]


@pytest.mark.parametrize("kernels", ["all", "on-demand"])
@pytest.mark.slow
def test_nvccs_depfile_is_covered_with_the_headers_of_device_code(project, kernels):
    source = '#ifdef __CUDA_ARCH__\n#include "device only.h"\n#endif\n__global__ void k() {}'
    write(project, {"k.cu": source, "device only.h": "// Nothing."})
    command = [toolkit().nvcc, "-arch=sm_90", "-c", "k.cu", "-o", "k.o", "-MD", "-MF", "k.d"]
    execute(*command)
    expected = rules_in(project / "k.d").files
    (project / "k.d").unlink()
    cc(*command, env={"KILNJIT_KERNELS": kernels})
    found = rules_in(project / "k.d").files
    assert found >= {*expected, os.path.realpath("device only.h")}
    assert all(map(os.path.isfile, found))


@pytest.mark.parametrize(
    "arguments",
    [
        ["--version"],
        ["-E", "-P", "my src/near.h", "-dM"],
        ["-c", "absent.cpp"],
        ["-c", "my src/main.cpp"],
        ["-c", "wrong.cpp"],
        ["-c", "wrong.cpp", "--no-such-flag"],
        ["-fsyntax-only", "-c", "wrong.cpp"],
        ["-xc++", "-S", "-", "-o", "-"],
        ["absent.o", "-o", "program"],
    ],
    ids=" ".join,
)
def test_an_error_or_an_unknown_command_gives_the_compilers_own_output(project, arguments):
    write(project, {"wrong.cpp": "int f() { return missing; }"})
    theirs = execute("g++", *arguments, status=None, input="int x;")
    ours = kilnjit("cc", "g++", *arguments, status=theirs.returncode, input="int x;")
    assert (ours.stdout, ours.stderr) == (theirs.stdout, theirs.stderr)
    assert not list(project.glob("*.o"))


def test_any_other_program_runs_unchanged():
    finished = kilnjit("cc", "sh", "-c", 'echo "$1"; exit 3', "sh", "--help", status=3)
    assert (finished.stdout, finished.stderr) == ("--help\n", "")


def test_a_flag_that_writes_another_file_still_writes_it(project):
    kilnjit("cc", "g++", *COMPILE, "-fstack-usage")
    assert (project / "main.su").exists()


def test_a_warning_is_printed_from_the_cache_too(project):
    write(project, {"warns.cpp": "void f() { int idle; }"})
    for _ in ("built", "cached"):
        assert re.search(r"warns.cpp:1:\d+: warning: unused", kilnjit("cc", "g++", "-Wall", "-c", "warns.cpp").stderr)


def test_a_response_file_is_read_each_time(project):
    for given, total in ((300, "321 "), (400, "421 ")):
        write(project, {"flags.rsp": "-I 'my $include#' @more.rsp", "more.rsp": f"-DGIVEN={given}"})
        cc("g++", "@flags.rsp", "-c", "my src/main.cpp")
        assert output_of("main.o").startswith(total)


@pytest.mark.slow
def test_a_pruned_object_links_with_functions_that_another_object_defines(project):
    import torch
    from torch.utils import cpp_extension

    main = """
        #include <ATen/ATen.h>
        #include <cstdio>
        at::Tensor elsewhere(const at::Tensor& x);
        template <class T> T instantiated_elsewhere(T x);
        int main() { std::printf("%d", instantiated_elsewhere(elsewhere(at::ones({3})).sum().item<int>())); }
    """
    other = """
        #include <ATen/ATen.h>
        at::Tensor elsewhere(const at::Tensor& x) { return x * 2; }
        template <class T> T instantiated_elsewhere(T x) { return x + 1; }
        template int instantiated_elsewhere(int);
    """
    write(project, {"first.cpp": main, "second.cpp": other})
    folders = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    for name in ("first.cpp", "second.cpp"):
        command = ["g++", "-std=c++20", abi, *(f"-I{folder}" for folder in folders), "-c", name]
        log = kilnjit("cc", *command, env={"KILNJIT_LOG": "info"}).stderr
        assert not re.search("full build|runs unchanged|keeping all bodies", log)
    (folder,) = cpp_extension.library_paths()
    libraries = os.path.dirname(os.path.realpath(f"{folder}/libtorch_cpu.so"))  # conda keeps its dependencies there.
    assert output_of("first.o", "second.o", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-lc10") == "7"


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
@pytest.mark.parametrize("flags", [[], ["-ffile-prefix-map=src=Z"]], ids=["plain", "own map"])
def test_the_macros_that_name_files_have_the_compilers_values(project, compiler, flags):
    main = '#include <stdio.h>\n#include <far.h>\nint main() { printf("%s %s %s %d", __FILE__, __BASE_FILE__, far, __INCLUDE_LEVEL__); }'
    write(project, {"src/names.cpp": main, "src/in/far.h": "const char* far = __FILE__;"})
    command = [compiler, *flags, "-Isrc/in", "-c", "src/names.cpp"]
    execute(*command, "-o", "plain.o")
    kilnjit("cc", *command, "-o", "ours.o")
    assert output_of("ours.o") == output_of("plain.o")


def test_an_options_file_with_quotes_means_what_it_means_to_nvcc(project):
    write(project, {"k.cu": "static_assert(X == 97);", "flags.rsp": "-DX='a'"})
    log = kilnjit("cc", toolkit().nvcc, "-optf", "flags.rsp", "-c", "k.cu", env={"KILNJIT_LOG": "info"}).stderr
    assert "runs unchanged: flags.rsp has a backslash or a single quote" in log


def test_flags_that_nvcc_takes_from_a_variable_apply(project):
    write(project, {"k.cu": "#include <value.h>", "1/value.h": "// Fine.", "2/value.h": "#error the second"})
    command = ["cc", toolkit().nvcc, "-c", "k.cu"]
    kilnjit(*command, env={"INCLUDES": "-I1"})
    assert "the second" in kilnjit(*command, env={"INCLUDES": "-I2"}, status=1).stderr


@pytest.mark.parametrize("search_path", [":other", "absent::other"])
def test_an_empty_entry_of_a_search_path_means_the_working_folder(project, search_path):
    main = '#include <stdio.h>\n#include <value.h>\nint main() { printf("%d", VALUE); }'
    write(project, {"src/k.cpp": main, "value.h": "#define VALUE 1", "other/value.h": "#define VALUE 2"})
    cc("g++", "-c", "src/k.cpp", env={"CPATH": search_path})
    assert output_of("k.o") == "1"


def test_the_assembler_looks_in_the_working_folder_first(project):
    main = r"""
        #include <stdio.h>
        asm(".data\n text: .incbin \"text.bin\"\n .byte 0\n .text");
        extern "C" char text[];
        int main() { printf("%s", text); }
    """
    write(project, {"src/k.cpp": main, "text.bin": "working", "other/text.bin": "included"})
    kilnjit("cc", "g++", "-Iother", "-c", "src/k.cpp")
    assert output_of("k.o").strip() == "working"


def test_a_compile_succeeds_without_standard_error(project):
    kilnjit("cc", "g++", *COMPILE, preexec_fn=lambda: os.close(2))
    assert output_of("main.o") == "321 my src/main.cpp"
