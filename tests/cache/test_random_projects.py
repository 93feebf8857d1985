"""Small projects are changed at random, and the cached result must always be that of a fresh build.

`python -m tests.cache.test_random_projects COUNT` tries that many seeds with each compiler.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import kilnjit as kj
from kilnjit._toolchains.observation import Observer
from tests.helpers import needs_clang, write

pytestmark = pytest.mark.slow

FOLDERS = ("first", "second", "system", "path", "src")
HEADERS = ("a.h", "b.h", "c.h", "sub/d.h", "sub/e.h")
STEPS = 12
# Each header adds its own number to a sum, so the result shows exactly which files were read.
SOURCE = """
#define QUOTED(name) #name
#define PROBE(name) __has_include(name)
template <long N> struct Value {};
constexpr long kSum = 0L
#include <a.h>
#include "b.h"
#if __has_include(<c.h>)
  + 1
#endif
#if PROBE(<sub/d.h>)
#include <sub/d.h>
#endif
  + FROM_FLAGS;
#ifdef __CUDACC__
__global__ void f(Value<kSum>*) {}
#else
extern "C" long linked(), alias();
extern "C" long one() { return 1; }
extern "C" long two() { return 2; }
long f() { return kSum + linked() + alias(); }
#endif
"""


class Project:
    def __init__(self, folder, compiler, seed):
        self.folder, self.compiler, self.rng = folder, compiler, random.Random(seed)
        self.history = []
        write(folder, {"src/main.cpp": SOURCE, "path/a.h": "+ 1000", "path/b.h": "+ 2000", "early/.keep": ""})
        self.edit_response_file()
        self.edit_linker_file()
        self.edit_archive("late")

    def number(self):
        return self.rng.randrange(1, 1 << 30)

    def edit_header(self):
        name = self.rng.choice(HEADERS)
        lines = [f"+ {self.number()}"]
        for other in HEADERS[HEADERS.index(name) + 1 :]:  # Only later ones, so that there is no circle.
            spelled = self.rng.choice([f"<{other}>", f'"{other}"', f"QUOTED({other})", f'"{os.path.basename(other)}"'])
            body = self.rng.choice([f"#include {spelled}", f"+ {self.number()}", ""])
            lines += [f"#if __has_include({spelled})", body, "#endif"] if body else []
        write(self.folder, {f"{self.rng.choice(FOLDERS)}/{name}": "\n".join(lines) + "\n"})

    def remove_header(self):
        if found := [path for path in sorted(self.folder.rglob("*.h")) if path.parent.name != "path"]:
            self.rng.choice(found).unlink()

    def remove_folder(self):
        shutil.rmtree(self.folder / self.rng.choice(["first", "second", "system", "src/sub"]), ignore_errors=True)

    def swap_folders(self):
        for name in ("first", "second"):
            (self.folder / name).mkdir(exist_ok=True)
        for old, new in (("first", "spare"), ("second", "first"), ("spare", "second")):
            (self.folder / old).rename(self.folder / new)

    def edit_response_file(self):
        folders = self.rng.sample([f"-I{self.folder}/first", f"-I{self.folder}/second"], 2)
        write(self.folder, {"flags.rsp": " ".join([*folders, f"-DFROM_FLAGS={self.rng.randrange(3)}"])})

    def edit_linker_file(self):
        write(self.folder, {"link.rsp": f"--defsym=alias={self.rng.choice(['one', 'two'])}"})

    def edit_archive(self, folder=None):
        place = self.folder / (folder or self.rng.choice(["early", "late"]))
        write(place, {"linked.c": f"long linked(void) {{ return {self.number()}; }}"})
        subprocess.run(["gcc", "-fPIC", "-c", "linked.c"], cwd=place, check=True)
        subprocess.run(["ar", "rcs", "liblinked.a", "linked.o"], cwd=place, check=True)

    def remove_archive(self):
        (self.folder / "early/liblinked.a").unlink(missing_ok=True)

    def change(self):
        edits = [self.edit_header] * 8 + [self.remove_header, self.remove_folder, self.swap_folders]
        edits += [self.edit_response_file, self.edit_linker_file, self.edit_archive, self.remove_archive]
        edit = self.rng.choice(edits)
        self.history.append(edit.__name__)
        edit()

    def result(self, cache):
        flags = [f"@{self.folder}/flags.rsp", "-isystem", f"{self.folder}/system"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KILNJIT_CACHE_DIR", str(cache))
            patch.setenv("CPLUS_INCLUDE_PATH", str(self.folder / "path"))
            source = self.folder / "src/main.cpp"
            if self.compiler.startswith("nv"):
                built = kj.load(source, lang="cuda", arch=90, compiler=self.compiler, flags=flags).kernel("f").compile()
                return built.signature.parameters[0].type, built.cached
            link = [f"-L{self.folder}/early", f"-L{self.folder}/late", "-llinked", f"-Wl,@{self.folder}/link.rsp"]
            function = kj.load(source, compiler=self.compiler, flags=flags, link_flags=link).f
            cached = function.compile().cached
            return function(), cached


def first_stale_step(folder, compiler, seed):
    """The edits up to one after which the cache gave another result than a fresh build, or None."""
    project = Project(folder / "project", compiler, seed)
    for _ in range(STEPS):
        value, _ = project.result(folder / "cache")
        shutil.rmtree(folder / "fresh/entries", ignore_errors=True)
        if (value, False) != project.result(folder / "fresh"):
            return project.history
        assert project.result(folder / "cache") == (value, True)
        project.change()
    return None


@pytest.mark.parametrize(
    ("compiler", "seed"),
    [
        ("g++", 1),
        ("g++", 2),
        ("g++", 3),
        pytest.param("clang++", 4, marks=needs_clang),
        ("nvrtc", 5),
        ("nvrtc", 6),
        ("nvcc", 7),
    ],
)
def test_the_cached_result_is_always_a_fresh_builds(tmp_path, compiler, seed):
    assert first_stale_step(tmp_path, compiler, seed) is None


@pytest.mark.parametrize(("kind", "suffix"), [("missing", ".h"), ("read", "link.rsp"), ("read", "liblinked.a")])
def test_it_notices_when_one_kind_of_input_is_dropped(tmp_path, monkeypatch, kind, suffix):
    take = Observer.take

    def forgetful(self, *arguments):
        seen = take(self, *arguments)
        for field in ("missing",) if kind == "missing" else ("read", "found", "tools"):
            setattr(seen, field, {path for path in getattr(seen, field) if not path.endswith(suffix)})
        return seen

    monkeypatch.setattr(Observer, "take", forgetful)
    assert any(first_stale_step(tmp_path / str(seed), "g++", seed) for seed in range(20))


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        for compiler in ("g++", "clang++", "nvrtc", "nvcc"):
            with tempfile.TemporaryDirectory() as folder:
                if edits := first_stale_step(Path(folder), compiler, seed):
                    sys.exit(f"{compiler} with seed {seed} is stale after {', '.join(edits)}")
    print(f"{sys.argv[1]} projects for each of 4 compilers stayed right through {STEPS} steps each")
