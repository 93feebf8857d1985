"""Anything that can change the binary causes a rebuild, and nothing else does."""

import os
import random
import shutil
import subprocess
import time

import pytest

import kilnjit as kj
from tests.helpers import HOST_COMPILERS, Spy, files_under, run, script, write

ALL_COMPILERS = [*HOST_COMPILERS, "nvrtc", "nvcc"]
USE = "template <int N> struct Value {};\n#ifdef __CUDACC__\n__global__\n#endif\nvoid f(Value<(K)>*) {}\n"


def build(folder, compiler="g++", **options):
    """The value of K that the binary of a.cpp was built with, and whether that was a hit."""
    if compiler.startswith("nv"):
        entry = kj.load(folder / "a.cpp", lang="cuda", arch=90, compiler=compiler, **options).kernel("f")
    else:
        entry = kj.load(folder / "a.cpp", compiler=compiler, **options).f
    built = entry.compile()
    return int(built.signature.parameters[0].type[6:-2]), built.cached


def k(value):
    return f"#define K {value}\n"


@pytest.mark.parametrize("compiler", ALL_COMPILERS)
def test_a_nested_header_counts_however_it_is_reached(project, cache, compiler):
    source = (
        '#include "quoted.h"\n#include <angled.h>\n#include <system.h>\n#define NAME "sub/macro.h"\n#include NAME\n'
    )
    tops = {"quoted.h": "A", "inc/angled.h": "B", "sys/system.h": "C", "sub/macro.h": "D", "forced.h": "E"}
    write(project, {"a.cpp": source + k("A + B + C + D + E") + USE, "inc/unread.h": ""})
    leaves = [f"{os.path.dirname(top) or '.'}/{name}.h" for top, name in tops.items()]
    for (top, name), leaf in zip(tops.items(), leaves, strict=True):
        write(project, {top: f'#include "{name}.h"\n', leaf: f"#define {name} 0\n"})
    options = {
        "include_dirs": [project / "inc"],
        "flags": ["-isystem", project / "sys", "-include", project / "forced.h"],
    }
    assert build(project, compiler, **options) == (0, False)
    for count, (name, leaf) in enumerate(zip(tops.values(), leaves, strict=True), 1):
        write(project, {leaf: f"#define {name} 1\n"})
        assert build(project, compiler, **options) == (count, False)
    write(project, {"inc/unread.h": "#error", "new.h": "#error"})
    assert build(project, compiler, **options) == (5, True)


@pytest.mark.parametrize("compiler", ALL_COMPILERS)
def test_a_header_that_appears_earlier_on_the_path_counts(project, cache, compiler):
    write(
        project,
        {"a.cpp": "#include <sub/top.h>\n" + USE, "second/sub/top.h": '#include "sub/k.h"', "third/sub/k.h": k(1)},
    )
    options = {"include_dirs": [project / name for name in ("first", "second", "third", "fourth")]}
    (project / "fourth").mkdir()
    assert build(project, compiler, **options) == (1, False)
    write(project, {"fourth/sub/k.h": k(9)})
    assert build(project, compiler, **options) == (1, True)
    for value, folder in enumerate(("second", "first", "second/sub"), 2):
        write(project, {f"{folder}/sub/k.h": k(value)})
        assert build(project, compiler, **options) == (value, False)


@pytest.mark.parametrize("compiler", ALL_COMPILERS)
@pytest.mark.parametrize("probe", ['__has_include("x.h")', "HAS(<x.h>)", "__has_include(NAME)"])
def test_a_header_that_is_only_probed_counts(project, cache, compiler, probe):
    head = "#define HAS(name) __has_include(name)\n#define NAME <x.h>\n"
    write(project, {"a.cpp": f"{head}#if {probe}\n{k(1)}#else\n{k(0)}#endif\n{USE}", "inc/other.h": ""})
    options = {"include_dirs": [project / "inc"]}
    assert build(project, compiler, **options) == (0, False)
    write(project, {"inc/x.h": ""})
    assert build(project, compiler, **options) == (1, False)
    (project / "inc/x.h").unlink()
    assert build(project, compiler, **options) == (0, True)


def test_a_header_that_shadows_a_system_one_or_a_computed_one_counts(project, cache):
    write(
        project,
        {
            "a.cpp": '#include <climits>\n#define NAME "m.h"\n#include NAME\n' + k("CHAR_BIT + M") + USE,
            "inc/m.h": "#define M 0",
        },
    )
    options = {"include_dirs": [project / "inc"]}
    assert build(project, **options) == (8, False)
    write(project, {"inc/limits.h": "#define CHAR_BIT 9"})
    assert build(project, **options) == (9, False)
    write(project, {"m.h": "#define M 10"})
    assert build(project, **options) == (19, False)


def test_one_header_reached_two_ways_is_two_headers_once_they_part(project, cache):
    header = "#pragma once\n#undef K\n"
    write(
        project,
        {"a.cpp": '#include "one/k.h"\n#include <k.h>\n' + USE, "one/k.h": header + k(1), "two/k.h": header + k(2)},
    )
    assert [build(project, include_dirs=[project / name])[0] for name in ("one", "two")] == [1, 2]


@pytest.mark.parametrize("touched", ["one/twin.h", "two/twin.h"])
@pytest.mark.parametrize("compiler, once", [("g++", "#pragma once"), ("nvcc", "#pragma once"), ("g++", "GUARD")])
def test_identical_headers_with_pragma_once_are_one_only_while_their_times_match(
    project, cache, compiler, once, touched
):
    twin = once + '\n#undef K\n#include "k.h"\n'
    source = '#define GUARD _Pragma("once")\n#include "one/twin.h"\n#include "two/twin.h"\n' + USE
    write(project, {"a.cpp": source, "one/twin.h": twin, "two/twin.h": twin, "one/k.h": k(1), "two/k.h": k(2)})

    def build_at(second, *names):
        for name in names:
            os.utime(project / name, (second, second))
        return build(project, compiler)

    assert build_at(1000, "one/twin.h", "two/twin.h") == (1, False)
    assert build_at(2000, "one/twin.h", "two/twin.h") == (1, True)
    assert build_at(3000, touched) == (2, False)
    assert build_at(4000, touched) == (2, True)
    assert build_at(2000, touched) == (1, True)


def test_a_link_to_a_header_with_pragma_once_is_another_header_once_it_is_a_later_copy(project, cache):
    twin = '#pragma once\n#undef K\n#include "k.h"\n'
    source = '#include "one/twin.h"\n#include "two/twin.h"\n' + USE
    write(project, {"a.cpp": source, "one/twin.h": twin, "one/k.h": k(1), "two/k.h": k(2)})
    os.utime(project / "one/twin.h", (1000, 1000))
    (project / "two/twin.h").symlink_to("../one/twin.h")
    assert build(project) == (1, False)
    (project / "two/twin.h").unlink()
    write(project, {"two/twin.h": twin})
    assert build(project) == (2, False)


@pytest.mark.parametrize("name", ["a.cpp", "k.h"])
def test_the_same_length_and_the_old_mtime_do_not_hide_an_edit(project, cache, name):
    write(project, {"a.cpp": '#include "k.h"\n#define J 1\n' + USE, "k.h": k("J * 1")})
    time.sleep(2.1 * (name == "k.h"))  # Until its stamp is trusted.
    assert [build(project), build(project)] == [(1, False), (1, True)]
    path, before = project / name, (project / name).stat()
    path.write_text(path.read_text().replace(" 1\n", " 2\n"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert build(project) == (2, False)


@pytest.mark.parametrize(
    "edit",
    [
        "echo '#define K 2' > inc/k.h",
        "sed -i 's/#include <k.h>/#define K 2/' a.cpp",
        "mkdir first; echo '#define K 2' > first/k.h",
        "ln -sfn new inc",
        "mv old older; mv new old",
    ],
)
def test_an_edit_while_the_compiler_runs_leaves_no_old_binary_under_a_new_key(project, tmp_path, cache, edit):
    write(project, {"a.cpp": "#include <k.h>\n" + USE, "old/k.h": k(1), "new/k.h": k(2)})
    (project / "inc").symlink_to("old")
    spy = Spy(tmp_path / "spy", after=f"cd {project}; [ -e done ] || {{ touch done; {edit}; }}")
    options = {"include_dirs": [project / "first", project / "inc"]}
    assert [build(project, str(spy.path), **options) for _ in range(2)] == [(2, False), (2, True)]


def test_a_header_that_keeps_changing_is_built_but_not_cached(project, tmp_path, cache):
    write(project, {"a.cpp": '#include "k.h"\nint f() { return K; }', "k.h": k(1)})
    spy = Spy(tmp_path / "spy", after=f"echo // >> {project}/k.h")
    with pytest.warns(RuntimeWarning, match=r"k\.h keeps changing"):
        assert kj.load(project / "a.cpp", compiler=spy.path).f() == 1
    assert not files_under(cache / "entries")


@pytest.mark.parametrize("compiler", ALL_COMPILERS)
def test_the_variables_that_compilers_read_count(project, cache, monkeypatch, compiler):
    write(project, {"a.cpp": "#include <k.h>\n" + USE, "1/k.h": k("1 + J"), "2/k.h": k("2 + J")})
    monkeypatch.chdir(project)
    for value in (1, 2):
        monkeypatch.setenv("CPATH", str(value))
        assert build(project, compiler, defines={"J": 0}) == (value, False)
    for value in (10, 20) if compiler.startswith("nv") else ():
        monkeypatch.setenv("NVCC_APPEND_FLAGS", f"-DJ={value}")
        assert build(project, compiler) == (2 + value, False)


@pytest.mark.parametrize("compiler", ["nvcc", "auto"])
def test_the_variables_of_nvccs_stages_count(project, cache, monkeypatch, compiler):
    write(project, {"k.cu": "__global__ void k(int* out) { *out = 1; }"})
    plain = kj.build(project / "k.cu", kind="cubin", arch=90, compiler=compiler).path.read_bytes()
    monkeypatch.setenv("PTXAS_FLAGS", "-O0")
    assert kj.build(project / "k.cu", kind="cubin", arch=90, compiler=compiler).path.read_bytes() != plain


def test_options_that_do_not_change_the_binary_do_not_change_the_key(project, cache, monkeypatch):
    write(project, {"a.cpp": k("A + B") + USE})
    assert build(project, defines={"A": 1, "B": 2}) == (3, False)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/somewhere")
    monkeypatch.setenv("MAX_JOBS", "3")
    assert build(project, defines={"B": 2, "A": 1}, timeout=99, forbid_spills=True, arch=80) == (3, True)
    for options in ({"flags": ["-O1"]}, {"std": 20}, {"fast_math": True}, {"libraries": ["dl"]}):
        assert build(project, defines={"A": 1, "B": 2}, **options) == (3, False)


@pytest.mark.parametrize("how", ["name", "path", "response file"])
def test_a_linked_library_counts(project, cache, how):
    def archive(value):
        write(project, {"x.c": f"int x(void) {{ return {value}; }}"})
        subprocess.run("gcc -fPIC -c x.c && ar rcs libx.a x.o", shell=True, cwd=project, check=True)

    write(project, {"link.rsp": f"\ufeff-L{project}\r\n-lx\r\n"})
    given = {"name": [f"-L{project}", "-lx"], "path": [project / "libx.a"], "response file": [f"@{project}/link.rsp"]}[
        how
    ]
    for value in (1, 2):
        archive(value)
        assert kj.inline('extern "C" int x(); int f() { return x(); }', link_flags=given).f() == value


def test_compilers_behind_one_path_have_entries_of_their_own(project, tmp_path, cache, monkeypatch):
    """The wrapper stays as it is. What it runs is replaced, and then shadowed on PATH."""
    write(project, {"a.cpp": USE})
    wrapper = str(script(tmp_path / "wrapper", 'exec real-compiler "$@"'))
    monkeypatch.setenv("PATH", f"{tmp_path}/first:{tmp_path}/second:{os.environ['PATH']}")
    results = []
    for folder, value in (("second", 1), ("second", 2), ("second", 1), ("first", 3)):
        script(tmp_path / folder / "real-compiler", f'exec g++ -DK={value} "$@"')
        results.append(build(project, wrapper))
    assert results == [(1, False), (2, False), (1, True), (3, False)]


def test_the_programs_that_the_driver_runs_count(project, tmp_path, cache, monkeypatch):
    write(project, {"a.cpp": k(1) + USE})
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    assert build(project) == (1, False)
    script(tmp_path / "bin/as", f'exec {shutil.which("as")} "$@"')
    assert build(project) == (1, False)
    (tmp_path / "bin/as").unlink()
    assert build(project) == (1, True)


def test_a_wrapper_is_probed_once_and_again_when_its_variable_changes(project, tmp_path, cache, monkeypatch):
    write(project, {"a.cpp": USE})
    wrapper = str(script(tmp_path / "wrapper", f'echo "$1" >> {tmp_path}/log; exec g++ -DK=$CHOICE "$@"'))
    for value, expected in ((1, False), (1, True), (2, False)):
        monkeypatch.setenv("CHOICE", str(value))
        assert build(project, wrapper) == (value, expected)
    assert (tmp_path / "log").read_text().count("-###") == 2


def test_another_abi_has_an_entry_of_its_own(project, cache):
    write(project, {"a.cpp": "#include <string>\n" + k("sizeof(std::string)") + USE})
    results = [build(project, defines={"_GLIBCXX_USE_CXX11_ABI": abi}) for abi in (0, 1, 0)]
    assert results == [(8, False), (32, False), (8, True)]


def test_march_native_on_another_processor_is_another_entry(project, cache, in_mounts):
    write(project, {"cpuinfo": "vendor_id : Other\nflags : sse\n"})
    code = "print(*(kj.inline('void f() {}', flags=flags).f.compile().cached for flags in ([], ['-march=native'])))"
    elsewhere = in_mounts(f"mount --bind {project}/cpuinfo /proc/cpuinfo")
    assert [run(code), run(code, prefix=elsewhere), run(code)] == ["False False", "True False", "True True"]


@pytest.mark.parametrize("compiler", ALL_COMPILERS)
def test_a_moved_or_touched_project_and_cache_need_no_compile(tmp_path, monkeypatch, compiler):
    old, new = tmp_path / "old", tmp_path / "new place"
    source = "#include \"../shared/j.h\"\n#include <k.h>\nstatic_assert(__FILE__[0] != '/');\n" + USE
    write(
        old,
        {"src/a.cpp": source, "shared/j.h": "#define J 1\n", "inc/k.h": k("J") + "static_assert(__FILE__[0] != '/');"},
    )

    def build_in(root, **options):
        monkeypatch.setenv("KILNJIT_CACHE_DIR", str(root / "cache"))
        return build(root / "src", compiler, flags=["-isystem", root / "inc"], **options)

    assert [build_in(old), build_in(old, lineinfo=False)] == [(1, False), (1, True)]
    shutil.copytree(old, new, copy_function=shutil.copy)
    assert build_in(new) == (1, True)
    write(new, {"shared/j.h": "#define J 2\n"})
    assert [build_in(new), build_in(old)] == [(2, False), (1, True)]


def test_line_information_and_absolute_includes_tie_a_build_to_its_place(tmp_path, cache):
    old, new = tmp_path / "old", tmp_path / "new"
    write(old, {"a.cpp": f'#include "{old}/k.h"\n' + USE, "k.h": k(1)})
    shutil.copytree(old, new)
    assert [build(folder, lineinfo=True) for folder in (old, new)] == [(1, False), (1, False)]
    assert [build(folder) for folder in (old, new)] == [(1, False), (1, True)]
    write(old, {"k.h": k(2)})
    assert build(new) == (2, False)


def test_another_hash_seed_is_a_hit(cache):
    code = "print(kj.inline('#include <map>\\nvoid f() {}', defines=dict.fromkeys({'A1', 'B1', 'C1'}, 1)).f.compile().cached)"
    assert [run(code, env={"PYTHONHASHSEED": seed}) for seed in (1, 2, 3)] == ["False", "True", "True"]


def test_switching_back_is_a_hit(project, spy):
    write(project, {"a.cpp": '#include "k.h"\nint f() { return K; }'})
    for value, compiles in ((1, 1), (2, 1), (1, 0), (2, 0)):
        write(project, {"k.h": k(value)})
        assert (kj.load(project / "a.cpp").f(), spy.compiles()) == (value, compiles)


def test_a_failure_is_never_cached(project, spy):
    path = write(project, {"a.cpp": '#include "k.h"\nint f() { return K; }'})
    lib = kj.load(path)
    for _ in range(2):
        with pytest.raises(kj.CompileError):
            lib.f()
        assert spy.compiles() == 1
    write(project, {"k.h": k(1)})
    assert lib.f() == 1


@pytest.mark.parametrize(("compiler", "seed"), [("g++", 1), ("g++", 2), ("nvrtc", 3)])
@pytest.mark.slow
def test_after_any_edits_the_result_equals_a_fresh_builds(tmp_path, monkeypatch, compiler, seed):
    rng, root = random.Random(seed), tmp_path / "place0"
    folders, names = ["", "one/", "two/", "one/sub/", "two/sub/"], ["p.h", "q.h", "r.h"]
    options = {"include_dirs": ["one", "two", "base"], "defines": {"D": 0}}

    def content(name):
        """Each header defines its own macro, and may include the next in some way."""
        later = names[names.index(name) + 1 :][:1]
        line = rng.choice(['#include "{}"', "#include <{}>", '#define N{1} "{0}"\n#include N{1}'])
        return (
            "".join(line.format(other, other[0]) + "\n" for other in later)
            + f"#define {name[0].upper()}V {rng.randrange(3)}\n"
        )

    def source():
        first = rng.choice(['"p.h"', "<p.h>", "<sub/p.h>"])
        probe = f"#if __has_include({rng.choice(['<r2.h>', chr(34) + 'r2.h' + chr(34)])})\n#define H 1\n#else\n#define H 0\n#endif\n"
        return f"#include {first}\n{probe}" + k("PV + 3 * QV + 9 * RV + 27 * H + 54 * D") + USE

    write(root, {"a.cpp": source(), **{f"base/{sub}{name}": content(name) for name in names for sub in ("", "sub/")}})
    hits = 0
    for step in range(60):
        action, name = rng.randrange(9), rng.choice(names)
        own = [path for path in files_under(root) if path.suffix == ".h" and "base" not in path.parts]
        if action < 2:
            write(root, {rng.choice([*folders, "base/"]) + name: content(name)})
        elif action == 2:
            write(root, {rng.choice(folders) + "r2.h": ""})
        elif action in (3, 4) and own:
            rng.choice(own).unlink()
        elif action == 5:
            write(root, {"a.cpp": source()})
        elif action == 6:
            root = root.rename(tmp_path / f"place{step + 1}")
        elif action == 7:
            options["include_dirs"][:2] = options["include_dirs"][1::-1]
        else:
            options["defines"]["D"] = rng.randrange(2)
        monkeypatch.chdir(root)
        monkeypatch.setenv("KILNJIT_CACHE_DIR", str(tmp_path / "kept"))
        value, hit = build(root, compiler, **options)
        monkeypatch.setenv("KILNJIT_CACHE_DIR", str(tmp_path / f"fresh{step}"))
        assert (value, False) == build(root, compiler, **options), step
        hits += hit
    assert 15 < hits < 55


@pytest.mark.parametrize("compiler", ["g++", "nvcc"])
@pytest.mark.parametrize("flags", [["-MMD", "-MP", "-MF", "x.d"], ["-Wp,-MMD,x.d"]])
def test_the_users_own_dependency_flags_hide_no_header(project, cache, compiler, flags):
    for value in (1, 2):
        write(project, {"a.cpp": "#include <k.h>\n" + USE, "sys/k.h": k(value)})
        assert build(project, compiler, flags=[*flags, "-isystem", project / "sys"]) == (value, False)
