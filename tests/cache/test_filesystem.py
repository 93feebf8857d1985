"""Damaged entries, and filesystems that misbehave. The faults come from outside: real mounts, or a preloaded library."""

import os
import random
import shutil
import stat
import subprocess

import pytest

import kilnjit as kj
from kilnjit._cache import entries
from kilnjit._system import file_state
from tests.helpers import ROOT, Spy, files_under, finish, run, start, write

SOURCE = "int f() { return 42; }"
CALL = f"print(kj.inline({SOURCE!r}).f(), kj.inline('int g() {{ return 7; }}').g())"


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    path = tmp_path_factory.mktemp("faults") / "faults.so"
    subprocess.run(["gcc", "-shared", "-fPIC", ROOT / "tests/fakes/faults.c", "-o", path, "-ldl"], check=True)
    return path


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    return tmp_path / "temp"


def warnings_in(text):
    return text.count("RuntimeWarning")


DAMAGES = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "altered": lambda path: path.write_bytes(
        path.read_bytes()[:-200] + bytes(byte ^ 1 for byte in path.read_bytes()[-200:])
    ),
    "gone": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["binary.so", "manifest.json"])
def test_a_damaged_file_is_found_before_loading(spy, damage, name):
    running = kj.inline(SOURCE).f
    path = running.compile().path.with_name(name)
    assert (running(), spy.compiles()) == (42, 1)
    DAMAGES[damage](path)
    with pytest.warns(RuntimeWarning, match=f"damaged \\({name}") as caught:
        assert kj.inline(SOURCE).f() == 42
    assert (len(caught), kj.inline(SOURCE).f(), running(), spy.compiles()) == (1, 42, 42, 1)


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_note_is_only_slower(spy, cache, damage):
    kj.inline(SOURCE).f()
    for path in files_under(cache / "notes"):
        DAMAGES[damage](path)
    assert (kj.inline(SOURCE).f(), kj.inline("int g() { return 1; }").g(), spy.compiles()) == (42, 1, 2)


def test_an_entry_with_random_damage_is_never_served(cache):
    folder, rng = str(kj.inline(SOURCE).f.compile().path.parent), random.Random(0)
    good = {path: path.read_bytes() for path in files_under(folder)}
    for _ in range(1000):
        path, data = rng.choice(list(good.items()))
        at = rng.randrange(rng.choice([80, len(data)]))  # The version and the checksum come first.
        changed = data[:at] + rng.randbytes(rng.randint(0, 2)) + data[at + rng.choice([0, 1, 2, len(data)]) :]
        if changed != data:
            path.write_bytes(changed)
            with pytest.raises((entries.DamagedError, entries.OtherFormatError)):
                entries.read_artifact(folder, entries.read_manifest(folder), {})
            path.write_bytes(data)
    assert kj.inline(SOURCE).f.compile().cached


def test_stamps_are_what_stat_says_of_each_path(tmp_path):
    write(tmp_path, {f"{folder}/{name}": name for folder in ("a", "a/sub", "ab") for name in ("x", "yy", "zzz")})
    (tmp_path / "link").symlink_to("a")
    (tmp_path / "a/broken").symlink_to("nowhere")
    names = ["x", "yy", "zzz", "sub", "sub/", "", ".", "..", "broken", "absent"]
    folders, rng = ["a", "ab", "a/sub", "link", "a/x", "absent", "a/" * 3000], random.Random(0)
    paths = [f"{tmp_path}/{folder}/{name}" for folder in folders * 20 for name in rng.sample(names, rng.randint(1, 9))]

    def expected(path):
        found = os.stat(path) if os.path.exists(path) else None
        fields = ("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
        return file_state.STAMP.pack(*(getattr(found, name, 0) for name in fields))

    assert file_state.split(file_state.stamps(paths)) == [*map(expected, paths)] and file_state.stamps([]) == b""


def test_damaged_ptx_is_built_again(cache):
    def build():
        return kj.inline("__global__ void k() {}", "cuda", arch=90).kernel().compile()

    first = build()
    DAMAGES["cut"](first.path.with_name("kernel.ptx"))
    with pytest.warns(RuntimeWarning, match="kernel.ptx fails"):
        assert build().ptx == first.ptx


def test_an_unknown_format_is_a_miss_and_is_left_alone(spy):
    manifest = kj.inline(SOURCE).f.compile().path.with_name("manifest.json")
    text = manifest.read_text().replace(f'"format": {entries.FORMAT}', '"format": 99')
    manifest.write_text(text)
    assert [(kj.inline(SOURCE).f(), spy.compiles()) for _ in range(2)] == [(42, 2), (42, 0)]
    run("from kilnjit._cli.main import main; sys.argv[1:] = 'cache', 'clear'; main()")
    assert manifest.read_text() == text and manifest.with_name("binary.so").exists()


@pytest.mark.parametrize("fault", ["no-locks", "idle-locks", "stale", "unseen", "busy"])
def test_network_filesystem_faults_give_right_results(cache, faults, fault):
    env = {"LD_PRELOAD": faults, "FAULT": fault}
    outcomes = [finish(process) for process in [start(CALL, env=env) for _ in range(4)]] + [
        finish(start(CALL, env=env))
    ]
    assert [(out, warnings_in(err)) for out, err in outcomes] == [("42 7", 0)] * 5
    assert any("[fault]" in err for _, err in outcomes)
    assert finish(start(CALL)) == ("42 7", "")


def test_a_quota_at_flush_time_leaves_no_partial_entry(cache, faults):
    out, err = finish(start(CALL, env={"LD_PRELOAD": faults, "FAULT": "quota"}))
    assert (out, warnings_in(err)) == ("42 7", 1) and "quota" in err
    assert not files_under(cache / "entries") + files_under(cache / "staging")


def test_a_full_disk_is_one_warning(cache, in_mounts):
    cache.mkdir()
    code = (
        CALL
        + f"; print(len([name for *_, names in os.walk('{cache}/entries') for name in names]), os.listdir('{cache}/staging'))"
    )
    out, err = finish(start(code, prefix=in_mounts(f"mount -t tmpfs -o size=12k none {cache}")))
    assert (out.split(), warnings_in(err)) == (["42", "7", "0", "[]"], 1) and "No space left" in err


def test_a_full_temporary_folder_is_named(cache, temp, in_mounts):
    _, err = finish(start(CALL, prefix=in_mounts(f"mount -t tmpfs -o size=8k none {temp}")), 1)
    assert "CompileError" in err and "No space left" in err


@pytest.mark.parametrize("lineinfo", [False, True])
def test_a_noexec_cache_works(cache, in_mounts, lineinfo):
    cache.mkdir()
    code = f"for _ in 1, 2: f = kj.inline({SOURCE!r}, lineinfo={lineinfo}).f; print(f.compile().cached, f())"
    assert finish(start(code, prefix=in_mounts(f"mount -t tmpfs -o noexec none {cache}"))) == ("False 42\nTrue 42", "")


@pytest.mark.parametrize("home", ["unset", "read-only"])
def test_without_a_usable_home_a_private_fallback_is_used(spy, project, temp, in_mounts, home):
    env = {"KILNJIT_CACHE_DIR": None, "XDG_CACHE_HOME": None, "HOME": None if home == "unset" else project}
    prefix = in_mounts(f"mount -t tmpfs -o ro,mode=700 none {project}")
    for compiles in (2, 0):
        out, err = finish(start(CALL, env=env, prefix=prefix))
        assert (out, warnings_in(err), spy.compiles()) == ("42 7", 1, compiles)
    assert [stat.S_IMODE(path.stat().st_mode) for path in temp.iterdir()] == [0o700]


def test_the_default_root_is_private(project):
    env = {"KILNJIT_CACHE_DIR": None, "XDG_CACHE_HOME": None, "HOME": project}
    assert finish(start("os.umask(0)\n" + CALL, env=env)) == ("42 7", "")
    assert stat.S_IMODE((project / ".cache/kilnjit").stat().st_mode) == 0o700


@pytest.mark.parametrize("loose", ["kilnjit", "."])
def test_a_folder_that_others_can_write_is_never_trusted(spy, project, temp, loose):
    env = {"KILNJIT_CACHE_DIR": None, "XDG_CACHE_HOME": project}
    run(CALL, env=env)
    planted = shutil.copytree(project / "kilnjit", temp / f"kilnjit-cache-{os.geteuid()}")
    for folder in (project / loose, planted):
        folder.chmod(0o777)
    spy.compiles()
    # With nowhere else to go, it builds and keeps nothing.
    no_other_folders = "from kilnjit._system import settings; settings.Settings.temp_folders = [os.environ['TMPDIR']]\n"
    out, err = finish(start(no_other_folders + CALL, env=env))
    assert (out, warnings_in(err), spy.compiles()) == ("42 7", 1, 2) and "other users can write" in err


def test_a_shared_root_follows_the_umask(cache):
    run("os.umask(0o002)\n" + CALL)
    assert all(path.stat().st_mode & stat.S_IWGRP for path in (cache, *cache.rglob("*")))


def test_a_cache_deleted_in_the_middle_of_a_build_comes_back(cache, tmp_path):
    spy = Spy(tmp_path / "spy", after=f"rm -rf {cache}")
    assert [kj.inline(SOURCE, compiler=spy.path).f() for _ in range(2)] == [42, 42] and spy.compiles() == 1


def test_all_roots_are_read_and_the_first_is_written(spy, cache, tmp_path, in_mounts):
    kj.inline(SOURCE).f()
    before, top = files_under(cache), tmp_path / "top"
    read_only = in_mounts(f"mount --bind {cache} {cache}; mount -o remount,bind,ro {cache}")
    assert finish(start(CALL, env={"KILNJIT_CACHE_DIR": f"{top}:{tmp_path}/absent:{cache}"}, prefix=read_only)) == (
        "42 7",
        "",
    )
    assert (spy.compiles(), files_under(cache), len(files_under(top / "entries"))) == (2, before, 2)
    assert finish(start(f"print(kj.inline({SOURCE!r}).f())", prefix=read_only)) == ("42", "")


def test_damage_in_a_lower_root_is_passed_over(spy, cache, tmp_path, monkeypatch):
    path = kj.inline(SOURCE).f.compile().path
    DAMAGES["cut"](path)
    monkeypatch.setenv("KILNJIT_CACHE_DIR", f"{tmp_path}/top:{cache}")
    with pytest.warns(RuntimeWarning, match="is ignored") as caught:
        assert [kj.inline(SOURCE).f() for _ in range(2)] == [42, 42]
    assert (len(caught), spy.compiles(), path.exists()) == (1, 2, True)
