"""A static in an inline function is one object for a binary and its libraries, and for all extensions but reloads."""

import ctypes
import shutil
import subprocess

import pytest

import kilnjit as kj
from kilnjit.torch import load
from tests.helpers import HOST_COMPILERS, write

# Each test has its own namespace, because a library stays in the process.
HEADER = """
namespace NAME {
inline int& level() { static int value; return value; }
inline int& guarded() { static int& value = *new int(); return value; }
inline int& per_thread() { static thread_local int value; return value; }
template <class T> struct Count { static int value; };
template <class T> int Count<T>::value;
inline int& only_users() { static int value; return value; }
inline int& users_guarded() { static int& value = *new int(); return value; }
inline int& users_per_thread() { static thread_local int& value = *new int(); return value; }
#ifdef SIZE
inline int& last_slot() { static int values[SIZE]; return values[SIZE - 1]; }
#endif
void advance();
}
"""
LIBRARY = """
#include "state.h"
void NAME::advance() { ++level(); ++guarded(); ++per_thread(); ++Count<float>::value; }
extern "C" void advance_NAME() { NAME::advance(); }
"""
USER = """
#include "state.h"
using namespace NAME;
static int digits() { return level() * 1000 + guarded() * 100 + per_thread() * 10 + Count<float>::value; }
extern "C" int shared() { ADVANCE; return digits(); }
extern "C" int own() { return ++only_users() + OFFSET; }
extern "C" int other_kinds() { return ++users_guarded() * 10 + ++users_per_thread(); }
#ifdef SIZE
extern "C" int last() { return ++last_slot(); }
#endif
template <int N> int variant() { ADVANCE; return digits() + N; }
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.name = folder.name
        files = {"state.h": HEADER, "library.cpp": LIBRARY, "user.cpp": USER}
        write(folder, {name: text.replace("NAME", self.name) for name, text in files.items()})
        self.library = folder / f"lib{self.name}.so"
        self.link_flags = [f"-L{folder}", f"-l{self.name}"]

    def build_library(self, compiler="g++"):
        subprocess.run(
            [compiler, "-O2", "-shared", "-fPIC", "library.cpp", "-o", self.library], cwd=self.folder, check=True
        )

    def extension(self, offset=0, advance="advance()", name="user", link_flags=(), flags=()):
        flags = [f"-DOFFSET={offset}", f"-DADVANCE='{advance}'", *flags]
        ldflags = [*link_flags, *self.link_flags]
        name = f"{self.name}_{name}"
        return ctypes.CDLL(load(name, [self.folder / "user.cpp"], flags, extra_ldflags=ldflags, is_python_module=False))

    def load(self, **options):
        defines = {"OFFSET": 0, "ADVANCE": "advance()"}
        return kj.load(self.folder / "user.cpp", defines=defines, link_flags=self.link_flags, **options)


@pytest.fixture
def state(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_a_reload_shares_its_librarys_statics_and_has_fresh_ones_of_its_own(state, compiler):
    state.build_library(compiler)
    first = state.extension()
    assert (first.shared(), first.own(), first.own()) == (1111, 1, 2)
    second = state.extension(offset=100)
    assert (second.shared(), second.own()) == (2222, 101)
    assert (first.shared(), first.own()) == (3333, 3)


def test_extensions_share_statics_until_their_owner_is_reloaded(state):
    state.link_flags = []

    def counts(name, offset):
        extension = state.extension(offset, advance="", name=name)
        return extension.own() - offset, extension.other_kinds()

    assert [counts("owner", 0), counts("guest", 0), counts("guest", 100)] == [(1, 11), (2, 22), (3, 33)]
    assert [counts("owner", 100), counts("owner", 200)] == [(1, 11), (1, 11)]
    assert counts("owner", 0) == (4, 44)


def test_a_static_that_a_reload_adds_or_resizes_is_fresh(state):
    state.link_flags = []
    state.extension(advance="", name="owner")

    def last(name, size, offset=0):
        return state.extension(offset, advance="", name=name, flags=[f"-DSIZE={size}"]).last()

    assert [last("owner", 2), last("guest", 2), last("owner", 2, offset=1)] == [1, 2, 1]
    assert [last("guest", 1 << 24), last("guest", 2)] == [1, 3]


def test_reloads_share_the_statics_of_a_library_that_the_first_build_did_not_link(state):
    state.build_library()
    link_flags, state.link_flags = state.link_flags, []
    assert state.extension(advance="").shared() == 0
    assert [state.extension(offset, link_flags=link_flags).shared() for offset in (1, 2)] == [1111, 2222]


def test_statics_are_shared_with_a_loaded_library_that_the_linker_drops(state):
    state.build_library()
    ctypes.CDLL(state.library)[f"advance_{state.name}"]()
    assert state.extension(advance="", link_flags=["-Wl,--as-needed"]).shared() == 1111


def test_statics_are_shared_with_a_library_that_another_one_needs(state):
    state.build_library()
    write(
        state.folder,
        {"front/front.cpp": f'#include "../state.h"\nextern "C" void forward() {{ {state.name}::advance(); }}'},
    )
    command = ["g++", "-shared", "-fPIC", "front/front.cpp", *state.link_flags, "-Wl,-rpath,$ORIGIN/.."]
    subprocess.run([*command, "-o", "front/libfront.so"], cwd=state.folder, check=True)
    state.link_flags = [f"-L{state.folder}/front", "-lfront"]
    assert state.extension(advance="void forward(); forward()").shared() == 1111


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
@pytest.mark.parametrize("library_compiler", HOST_COMPILERS)
def test_every_binary_of_a_library_shares_the_statics_of_what_it_links(state, compiler, library_compiler):
    state.build_library(library_compiler)
    first, second = state.load(compiler=compiler), state.load(compiler=compiler)
    assert (first.shared(), first.variant[5](), second.shared()) == (1111, 2227, 3333)
    assert (first.own(), first.own(), second.own()) == (1, 2, 1)


@pytest.mark.parametrize("linker", ["gold", "lld"])
def test_other_linkers_share_them_too(state, linker):
    if not shutil.which(f"ld.{linker}"):
        pytest.skip(f"needs {linker}")
    state.build_library()
    state.link_flags.append(f"-fuse-ld={linker}")
    assert (state.load().shared(), state.extension().shared()) == (1111, 2222)


def test_statics_are_shared_with_a_library_that_kilnjit_built(state):
    kj.build(state.folder / "library.cpp", output=state.library)
    assert (state.load().shared(), state.extension().shared()) == (1111, 2222)
