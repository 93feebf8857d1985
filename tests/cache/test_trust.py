"""Code is not loaded from a remote folder, a cache root or a bundle that strangers could have written."""

import os

import pytest

import kilnjit as kj
from kilnjit._system import trust
from tests.helpers import files_under, finish, start

SOURCE = "int one() { return 1; }"
USE = f"print(kj.inline({SOURCE!r}).one.compile().cached)"


def use(**env):
    cached, errors = finish(start(USE, env=env))
    return cached == "True", errors


@pytest.mark.parametrize("level", ["parent", "root", "sticky root", "key", "entry"])
def test_an_unsigned_remote_folder_that_others_can_write_is_not_read(tmp_path, level):
    remote = tmp_path / "parent/remote"
    assert use(KILNJIT_REMOTE=remote, KILNJIT_CACHE_DIR=tmp_path / "first") == (False, "")
    assert use(KILNJIT_REMOTE=remote, KILNJIT_CACHE_DIR=tmp_path / "second") == (True, "")
    (entry,) = files_under(remote)
    opened = {"parent": remote.parent, "key": entry.parent, "entry": entry}.get(level, remote)
    opened.chmod(0o1777 if level == "sticky root" else 0o777)
    cached, errors = use(KILNJIT_REMOTE=f"file://{remote}", KILNJIT_CACHE_DIR=tmp_path / "third")
    assert not cached
    assert (
        f"other users can write to {opened}. A remote folder that others can write needs KILNJIT_REMOTE_KEY" in errors
    )


@pytest.mark.parametrize("scheme", ["file://", "simplecache::file://"])
def test_a_remote_folder_that_others_can_write_serves_only_with_a_key(tmp_path, scheme):
    remote = tmp_path / "remote"
    remote.mkdir()
    remote.chmod(0o777)
    assert "needs KILNJIT_REMOTE_KEY" in use(KILNJIT_REMOTE=f"{scheme}{remote}", KILNJIT_CACHE_DIR=tmp_path / "a")[1]
    assert not files_under(remote)
    signed = {"KILNJIT_REMOTE": remote, "KILNJIT_REMOTE_KEY": "a-dummy-secret"}
    assert [use(**signed, KILNJIT_CACHE_DIR=tmp_path / name) for name in "bc"] == [(False, ""), (True, "")]


@pytest.mark.parametrize("is_first", [True, False])
def test_a_named_root_that_every_user_can_write_is_not_read(tmp_path, is_first):
    root = tmp_path / "root"
    use(KILNJIT_CACHE_DIR=root)
    root.chmod(0o777)
    cached, errors = use(KILNJIT_CACHE_DIR=root if is_first else f"{tmp_path}/own:{root}", TMPDIR=tmp_path)
    assert not cached
    assert f"every user can write to {root}" in errors


def test_a_sticky_root_serves_while_its_folders_are_not_open(tmp_path, cache):
    cache.mkdir()
    cache.chmod(0o1777)
    assert [use(), use()] == [(False, ""), (True, "")]
    (cache / "entries").chmod(0o777)
    cached, errors = use(TMPDIR=tmp_path)
    assert not cached
    assert f"every user can write to {cache}/entries" in errors


def test_a_umask_of_0_opens_neither_a_root_nor_a_bundle(tmp_path, cache):
    code = f"os.umask(0)\nkj.precompile([kj.inline({SOURCE!r}).one], bundle=sys.argv[1])"
    assert finish(start(code, tmp_path / "one.kjb")) == ("", "")
    assert [path.stat().st_mode & 0o777 for path in (cache, cache / "entries", tmp_path / "one.kjb")] == [
        0o775,
        0o770,
        0o664,
    ]


def test_a_bundle_that_every_user_can_write_is_refused(tmp_path):
    bundle = tmp_path / "one.kjb"
    kj.precompile([kj.inline(SOURCE).one], bundle=bundle)
    bundle.chmod(0o666)
    with pytest.raises(kj.LoadError, match=r"every user can write to .*chmod o-w"):
        kj.add_bundle(bundle)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to give a folder away")
def test_a_strangers_folder_is_trusted_only_where_not_everybody_could_have_put_it(tmp_path):
    root = tmp_path / "parent/root"
    root.mkdir(parents=True)
    os.chown(root, 54321, 54321)
    assert trust.why_public(str(root)) == ""
    root.parent.chmod(0o1777)
    assert "belongs to a user outside your groups" in trust.why_public(str(root))
