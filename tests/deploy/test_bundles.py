"""Record, prebuild, bundle, and serve with no compiler."""

import json
import os
import random
import re
import shutil
import subprocess
import zipfile

import pytest

import kilnjit as kj
from kilnjit._build import bundle_reader
from kilnjit._deploy import record_reader
from kilnjit._system import settings
from tests.helpers import NO_GPU, ROOT, Spy, cli, finish, run, start, write
from tests.toolchains.test_observation import CALLS_G, archive

FILES = {
    "app/ops.cpp": '#include <cmath>\n#include "base.h"\nextern "C" int five();\nint plain() { return BASE + five(); }\n'
    "template <int N> int times(int x) { return N * x + BASE; }",
    "app/include/base.h": "#define BASE 100",
    "app/k.cu": "#include <base.h>\ntemplate <int N> __global__ void k(int* x) { *x = N + BASE; }\n"
    "int version() { int v = 0; cudaRuntimeGetVersion(&v); return v > 0; }",
    "app/libraries/five.c": "int five(void) { return 5; }",
}
APP = """
    started = []
    sys.addaudithook(lambda event, _: started.append(event) if event in ("subprocess.Popen", "os.posix_spawn", "os.fork", "os.exec") else None)
    lib = kj.load("app/ops.cpp", include_dirs="app/include", link_flags=["-Lapp/libraries", "-lfive"])
    cuda = kj.load("app/k.cu", include_dirs="app/include")
    cuda.kernel("k")[7](None, grid=1, block=1)
    best = kj.tune(lib.times, [{"template": 2}], 3, repeat=1, quiet=True)
    print(lib.plain(), lib.times[2](1), lib.times[3](1), cuda.version(), best(4), bool(started))
    for name in sys.argv[1:]:
        try:
            lib[name](1)
        except kj.NotPrebuiltError as error:
            print(error)
"""


def test_the_whole_path(project, tmp_path, cache, driver, call_log):
    write(project, FILES)
    subprocess.run(["gcc", "-shared", "five.c", "-o", "libfive.so"], cwd=project / "app/libraries", check=True)
    gpu = {"LD_LIBRARY_PATH": driver.folder}
    assert run(APP, cwd=project, env={"KILNJIT_RECORD": "run.jsonl", **gpu}) == "105 102 103 1 108 True"
    shutil.rmtree(cache)
    built = project.rename(tmp_path / "the builder's copy")
    assert "5 built" in cli("bundle", built / "run.jsonl", "-o", built / "kernels.kjb", env=NO_GPU)
    shutil.rmtree(cache)
    moved = built.rename(tmp_path / "production")
    hidden = dict.fromkeys(("PATH", "CXX", "CUDACXX", "HOME", "TMPDIR", "KILNJIT_CACHE_DIR"), "/proc/nowhere")
    env = {**gpu, **hidden, "CUDACXX": None, "KILNJIT_BUNDLE": moved / "kernels.kjb", "KILNJIT_COMPILE": "forbid"}
    call_log.take("launch")
    said, warnings = finish(start(APP, cwd=moved, env=env))
    assert (said, warnings, len(call_log.take("launch"))) == ("105 102 103 1 108 False", "", 1)
    refusal = run(APP, "times<4>", cwd=moved, env=env).splitlines()[1]
    assert re.match(r"times<4> of ops.cpp is not prebuilt: .*kernels.kjb does not have it; .*forbid", refusal)


@pytest.fixture
def bundled(project, cache):
    """A small project with its record and bundle, and no cache."""
    source = "#include <stdlib.h>\n#include <base.h>\n#include <more.h>\ntemplate <int N> int f() { return N + BASE + MORE; }"
    write(
        project,
        {"ops.cpp": source, "first/.keep": "", "second/base.h": "#define BASE 100", "path/more.h": "#define MORE 0"},
    )
    env = {"CPATH": "path", "KILNJIT_BUNDLE": "k.kjb", "KILNJIT_COMPILE": "forbid"}

    def use(folder=project, options="", **changes):
        code = f"try: print(kj.load('ops.cpp', include_dirs=['first', 'second'], {options}).f[2]())\nexcept kj.Error as error: print(error)"
        return run(code, cwd=folder, env=env | changes)

    assert use(KILNJIT_RECORD="run.jsonl", KILNJIT_BUNDLE=None, KILNJIT_COMPILE=None) == "102"
    cli("bundle", project / "run.jsonl", "-o", project / "k.kjb", env={"CPATH": project / "path"})
    shutil.rmtree(cache)
    return use


def test_an_edit_is_never_served_from_a_bundle(bundled, project, tmp_path):
    for number, (name, text, cause, fresh) in enumerate(
        (
            ("ops.cpp", "template <int N> int f() { return 7; }", "source .*ops.cpp changed", "7"),
            ("second/base.h", "#define BASE 200", "second/base.h changed", "202"),
            ("first/base.h", "#define BASE 300", "first/base.h appeared", "302"),
            ("path/more.h", "#define MORE 1", "path/more.h changed", "103"),
        )
    ):
        copy = shutil.copytree(project, tmp_path / f"copy{number}")
        assert bundled(copy) == "102"
        write(copy, {name: text})
        assert re.search(f"f<2> of ops.cpp is not prebuilt: .*k.kjb was made before.*{cause}", bundled(copy))
        assert bundled(copy, KILNJIT_COMPILE="allow") == fresh
    assert "now -DX=1" in bundled(options="defines={'X': 1}")
    shutil.rmtree(project / "second")  # Headers that were not shipped.
    assert bundled() == "102"


def test_it_serves_a_read_only_disk_with_no_system_headers(bundled, project, in_mounts):
    mounts = (
        f"mount -t tmpfs none /usr/include; mount --bind -o ro {project} {project}; mount -t tmpfs -o ro none /var/tmp"
    )
    code = """
        kj.add_bundle("k.kjb")
        f = kj.load("ops.cpp", include_dirs=["first", "second"]).f[2]
        print(f(), f.compile().cached, f.compile().path.read_bytes()[:4])
    """
    env = {"CPATH": "path", "KILNJIT_CACHE_DIR": "/var/tmp/cache", "PATH": "/usr/bin:/bin", "CXX": "/nowhere"}
    assert finish(start(code, cwd=project, env=env, prefix=in_mounts(mounts))) == (r"102 True b'\x7fELF'", "")


def test_a_bundle_is_the_same_from_any_place_order_and_cache(bundled, project, tmp_path):
    for options in ("std=20", "defines={'X': 1}"):
        bundled(options=options, KILNJIT_RECORD="run.jsonl", KILNJIT_COMPILE=None)
    copy = shutil.copytree(project, tmp_path / "elsewhere")
    write(copy, {"run.jsonl": "".join(reversed((copy / "run.jsonl").read_text().splitlines(True)))})
    for folder in (project, copy):
        cli(
            "bundle",
            folder / "run.jsonl",
            "-o",
            folder / "k.kjb",
            env={"CPATH": folder / "path", "KILNJIT_CACHE_DIR": folder / "c"},
        )
    assert (project / "k.kjb").read_bytes() == (copy / "k.kjb").read_bytes()


def test_another_target_processor_or_torch_is_a_miss(tmp_path, cache, monkeypatch):
    from kilnjit._toolchains.host import toolchain
    from kilnjit.torch import load_inline

    def kernel(arch):
        return kj.inline("__global__ void k() {}", "cuda", arch=arch).kernel().compile()

    def native():
        return kj.inline("int f() { return 1; }", flags=["-march=native"]).f()

    def extension():
        return load_inline("bundled", "int x;", is_python_module=False, no_implicit_headers=True)

    with monkeypatch.context() as patch:
        patch.setenv("KILNJIT_RECORD", str(tmp_path / "run.jsonl"))
        kernel(75), native(), extension()
    done = kj.prebuild(tmp_path / "run.jsonl", arch=["80", "89;90"], bundle=tmp_path / "k.kjb")
    assert (done.built, done.cached) == (2, 2)
    shutil.rmtree(cache)
    monkeypatch.setenv("KILNJIT_BUNDLE", str(tmp_path / "k.kjb"))
    monkeypatch.setenv("KILNJIT_COMPILE", "forbid")
    assert kernel(80).cached and kernel(90).resources.registers and native() == 1 and os.path.exists(extension())
    with pytest.raises(kj.NotPrebuiltError, match=r"for 75 is not prebuilt.*only for 80, 89, 90a"):
        kernel(75)
    monkeypatch.setattr(toolchain, "processor", lambda: "another")
    with pytest.raises(kj.NotPrebuiltError, match="another processor"):
        native()
    monkeypatch.setattr("torch.compiled_with_cxx11_abi", lambda: False)
    with pytest.raises(kj.NotPrebuiltError, match="framework changed"):
        extension()


def test_warn_names_each_miss_and_a_cache_hit_is_none(cache, monkeypatch):
    source = "template <int N> int f() { return N; }"
    monkeypatch.setenv("KILNJIT_COMPILE", "warn")
    with pytest.warns(RuntimeWarning, match=r"f<1> of inline.cpp is not prebuilt: it is not in the cache"):
        assert kj.inline(source).f[1]() == 1
    monkeypatch.setenv("KILNJIT_COMPILE", "forbid")
    lib = kj.inline(source)
    with pytest.raises(kj.CompileError) as caught:
        kj.precompile([lib.f[1], lib.f[2], lib.f[3]])
    assert [type(error) for _, error in caught.value.failures] == [kj.NotPrebuiltError] * 2
    monkeypatch.setenv("KILNJIT_COMPILE", "never")
    with pytest.raises(kj.ArgumentError, match="allow, warn or forbid"):
        kj.inline(source).f[1]()


def test_a_bad_bundle_is_refused_by_name(bundled, project, monkeypatch):
    good = (project / "k.kjb").read_bytes()

    def rezipped(extra=None, method=zipfile.ZIP_STORED):
        with (
            zipfile.ZipFile(write(project, {"old.zip": good})) as old,
            zipfile.ZipFile(project / "new.zip", "w", method) as new,
        ):
            for name, data in ({name: old.read(name) for name in old.namelist()} | (extra or {})).items():
                new.writestr(name, data)
        return (project / "new.zip").read_bytes()

    for data, match in (
        (good[:-30], "cut short"),
        (good.replace(b"\x7fELF", b"\x7fELG"), "is damaged"),
        (rezipped({"../escape": ""}), "leads out of it"),
        (rezipped({"bundle.json": '{"format": 99}'}), "format 99.*Upgrade"),
        (rezipped(method=zipfile.ZIP_DEFLATED), "compressed anew"),
    ):
        write(project, {"k.kjb": data})
        assert re.search(f"k.kjb cannot be used: .*{match}", bundled())
    assert "No such file" in bundled(KILNJIT_BUNDLE="missing.kjb")
    monkeypatch.setattr(bundle_reader, "MAX_BYTES", 1000)
    with pytest.raises(kj.LoadError, match="past the limits"):
        bundle_reader.Bundle(str(write(project, {"k.kjb": good})))


def test_no_damage_to_a_bundle_gives_a_wrong_result_or_a_strange_error(bundled, project, monkeypatch):
    good, rng, outcomes = (project / "k.kjb").read_bytes(), random.Random(0), set()
    monkeypatch.chdir(project)
    monkeypatch.setenv("CPATH", "path")
    monkeypatch.setenv("KILNJIT_COMPILE", "forbid")
    for number in range(300):
        at = rng.choice([rng.randrange(len(good)), len(good) - 1 - rng.randrange(600), rng.randrange(200)])
        monkeypatch.setenv(
            "KILNJIT_BUNDLE", str(write(project, {f"{number}.kjb": good[:at] + rng.randbytes(1) + good[at + 1 :]}))
        )
        try:
            outcomes.add(kj.load("ops.cpp", include_dirs=["first", "second"]).f[2]())
        except kj.Error as error:
            outcomes.add(type(error))
    assert {102, kj.LoadError} <= outcomes <= {102, kj.LoadError, kj.NotPrebuiltError}


def test_many_ranks_record_each_recipe_once_and_a_killed_one_does_no_harm(tmp_path, cache):
    record = tmp_path / "new folder/run.jsonl"
    code = "lib = kj.inline('template <int N> int f(char* x) { return N; }'); [lib.f[n](bytearray(b'SECRET')) for n in range(int(sys.argv[1]))]"
    for process in [start(code, 4, env={"KILNJIT_RECORD": record}) for _ in range(6)]:
        finish(process)
    lines = record.read_text().splitlines()
    assert len(lines) == 4 and "SECRET" not in record.read_text()
    record.write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(lines).encode()[:-50])
    assert len(record_reader.read(str(record))[0]) == 3
    run(code, 5, env={"KILNJIT_RECORD": record})  # Hits are recorded too.
    assert sorted(item.recipe.entries for item in record_reader.read(str(record))[0]) == [
        (f"f<{n}>",) for n in range(5)
    ]
    assert record.read_text().count('"format"') == 6


def test_records_that_each_begin_with_a_byte_order_mark_can_be_joined(tmp_path):
    record = tmp_path / "run.jsonl"
    run(
        "kj.inline('int f() { return 1; }').f(); kj.inline('int g() { return 2; }').g()", env={"KILNJIT_RECORD": record}
    )
    record.write_bytes(b"".join(line.encode("utf-8-sig") for line in record.read_text().splitlines(keepends=True)))
    assert len(record_reader.read(str(record))[0]) == 2


def test_a_child_can_record_after_a_fork_while_another_thread_was_recording(tmp_path):
    record = tmp_path / "run.jsonl"
    code = """
        import signal, threading
        is_recording, has_forked = threading.Event(), threading.Event()

        def pause_while_recording(event, arguments):
            if event == "open" and arguments[0] == os.environ["KILNJIT_RECORD"] and not is_recording.is_set():
                is_recording.set()
                has_forked.wait()

        sys.addaudithook(pause_while_recording)
        thread = threading.Thread(target=lambda: kj.inline("int f() { return 1; }").f())
        thread.start()
        assert is_recording.wait(120)
        child = os.fork()
        if child == 0:
            signal.alarm(60)  # This ends a child that waits for the lock of a thread that it does not have.
            kj.inline("int g() { return 2; }").g()
            os._exit(0)
        has_forked.set()
        thread.join()
        print(os.waitpid(child, 0)[1])
    """
    assert run(code, env={"KILNJIT_RECORD": record}) == "0"
    assert len(record_reader.read(str(record))[0]) == 2


def test_a_file_that_is_no_record_is_neither_added_to_nor_read(tmp_path, monkeypatch):
    other = write(tmp_path, {"notes.txt": "my notes\n"})
    monkeypatch.setenv("KILNJIT_RECORD", str(other))
    with pytest.warns(RuntimeWarning, match="holds something else"):
        assert kj.inline("int f() { return 1; }").f() == 1
    assert other.read_text() == "my notes\n"
    assert "notes.txt:1: this line is not part of a record" in cli("prebuild", other, status=1)


def test_prebuild_finishes_the_rest_and_names_what_failed(bundled, project, cache):
    line = json.loads((project / "run.jsonl").read_text())
    changed = json.dumps(line).replace("_kj0/ops.cpp", "_kj0/gone.cpp")
    write(project, {"more.jsonl": changed})
    said = cli("prebuild", project / "run.jsonl", project / "more.jsonl", env={"CPATH": project / "path"}, status=1)
    assert "1 of 2 builds failed" in said and "gone.cpp cannot be read" in said
    assert bundled(KILNJIT_BUNDLE=None) == "102"
    write(project, {"more.jsonl": changed.replace("_kj0/gone.cpp", "_kjtext/../../x.cpp")})
    assert "leads out of its folder" in cli("prebuild", project / "more.jsonl", status=1)
    assert "not a CUDA target" in cli("prebuild", project / "run.jsonl", "--arch", "banana", status=1)


def test_a_record_finds_its_project_when_either_has_moved(project, tmp_path, cache, monkeypatch):
    write(project, {"src/a.cpp": "#include <inc/v.h>\nint f() { return V; }", "inc/v.h": "#define V 1"})
    run("kj.load('src/a.cpp', include_dirs='.').f()", cwd=project, env={"KILNJIT_RECORD": "run.jsonl"})
    record = write(tmp_path, {"far/away/run.jsonl": (project / "run.jsonl").read_text()})
    assert kj.prebuild(record).cached == 1
    monkeypatch.chdir(project.rename(tmp_path / "moved"))
    assert kj.prebuild(record).cached == 1


def test_ranks_that_warm_one_list_share_it_out(tmp_path, cache, monkeypatch):
    source, record = "template <int N> int f() { return N; }", tmp_path / "run.jsonl"
    with monkeypatch.context() as patch:
        patch.setenv("KILNJIT_RECORD", str(record))
        kj.precompile(kj.inline(source).f[n] for n in range(32))
    # No compile ends before four ranks have each begun one, so this finishes only if the work is shared.
    wait = f"touch {tmp_path}/rank$PPID; for i in $(seq 600); do [ $(ls {tmp_path} | grep -c rank) -ge 4 ] && break; sleep 0.1; done"
    spy = Spy(tmp_path / "spy", before=wait)
    ranks = [start("print(kj.prebuild(sys.argv[1], jobs=1).built)", record, env={"CXX": spy.path}) for _ in range(8)]
    assert sorted(int(finish(rank)[0]) for rank in ranks) == [0] * 4 + [8] * 4
    assert spy.compiles() == 4


def test_no_damage_to_a_record_gives_another_error_than_kilnjits(bundled, project):
    rng, refused = random.Random(0), 0
    line = (project / "run.jsonl").read_text() + (ROOT / "tests/formats/version-1/run.jsonl").read_text()
    for _ in range(600):
        tokens = re.findall(r'"(?:\\.|[^"\\])*"|\w+|\[\]|.', line, re.S)
        values = [at for at, token in enumerate(tokens) if len(token) > 1 or token.isdigit()]
        tokens[rng.choice(values)] = rng.choice(
            ["-1", "7", "null", "[]", "{}", '""', '"x"', '"../x"', '["x"]', '"\\u0000"']
        )
        path = str(write(project, {"damaged.jsonl": "".join(tokens)}))
        try:
            assert all(
                record_reader.recipe_of(item, path, settings.read()).facts() for item in record_reader.read(path)[0]
            )
        except kj.Error:
            refused += 1
    assert 0 < refused < 600  # Both outcomes were met.


def test_a_bundle_misses_where_the_environment_leads_to_other_code(bundled, project):
    write(project, {"other/more.h": "#define MORE 5", "shadow/stdlib.h": "", "same/more.h": "#define MORE 0"})
    write(project, {"harmless/unused.h": "", "harmless/base.h": "#error An earlier folder has this."})
    for env in (
        {"CPATH": "same"},
        {"CPATH": "path:harmless"},
        {"CPATH": None},
        {"CXX": "clang++"},
        {"C_INCLUDE_PATH": "shadow"},
    ):
        assert bundled(**env) == "102", env
    assert "other/more.h changed" in bundled(CPATH="other")
    assert "shadow/stdlib.h was on the search path" in bundled(CPATH="path:shadow")
    assert "CXX had the flags -DMORE=1" in bundled(CXX="g++ -DMORE=1")
    assert "CXX had the flags -D MORE=1" in bundled(CXX="g++ -D MORE=1")


def test_a_bundle_misses_if_a_folder_has_gone_and_another_has_its_header(bundled, project):
    write(project, {"path/base.h": "#define BASE 400"})
    assert bundled() == "102"
    shutil.rmtree(project / "second")
    assert "path/base.h took the place of a header" in bundled()


def test_a_bundle_misses_if_library_path_leads_to_another_archive(project, cache):
    for value in (1, 2):
        archive(project / str(value), value)
    code = f"print(kj.inline({CALLS_G!r}, libraries=['given']).f())"
    run(code, env={"LIBRARY_PATH": project / "1", "KILNJIT_RECORD": project / "run.jsonl"})
    cli("bundle", project / "run.jsonl", "-o", project / "k.kjb", env={"LIBRARY_PATH": project / "1"})
    assert run(code, env={"LIBRARY_PATH": project / "2", "KILNJIT_BUNDLE": project / "k.kjb"}) == "2"


def test_a_bundle_misses_if_a_shared_library_appears_beside_its_archive(project, cache):
    archive(project, 1)
    code = f"print(kj.inline({CALLS_G!r}, libraries=['given'], link_flags=['-L{project}']).f())"
    run(code, env={"KILNJIT_RECORD": project / "run.jsonl"})
    cli("bundle", project / "run.jsonl", "-o", project / "k.kjb")
    kj.build(write(project, {"g.c": "int g(void) { return 2; }"}), kind="shared", output=project / "libgiven.so")
    assert run(code, env={"KILNJIT_BUNDLE": project / "k.kjb"}) == "2"
