"""Damaged input to each of kilnjit's own parsers gives a result or a kj.Error, and nothing else.

`python -m tests.test_fuzzing ROUNDS` runs the same at length.
"""

import contextlib
import json
import os
import random
import re
import shutil
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest

import kilnjit as kj
from kilnjit import ascend
from kilnjit._cache import choices
from kilnjit._cpp import confirmation, glue, scan, suggestions
from kilnjit._deploy import record_reader
from kilnjit._devices.cuda import clusters
from kilnjit._model import template_args
from kilnjit._model.recipe import Source
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.replay import export
from kilnjit._system import settings
from kilnjit._toolchains import observation
from kilnjit._toolchains.cuda import targets
from tests.helpers import ROOT, write

CPP_WORDS = (
    *'{ } ( ) < > [[ ]] [ ] ; , :: = -> * & ... " \' /* */ // R"( \\ 0 \0 é'.split(" "),
    *"template namespace inline extern struct using typedef operator static const int void auto f __global__".split(),
    *(
        "\n#if A\n",
        "\n#if 0\n",
        "\n#else\n",
        "\n#endif\n",
        "\n#ifndef G\n#define G\n",
        "\n#\n",
        "\n#define M(x) ",
        "\r",
    ),
)
FLAG_WORDS = (
    *"-I -D -U -L -l -isystem -include -Xcompiler --compiler-options -Wp, -Wl, -MD -MF @ = , ' \" \\ .. / x.a ~ -".split(),
    *(" ", "\0", "\n", "\udcff", "é", "90", "sm_", "+PTX", ";", "<", ">", "(", ")", "::", "f"),
)
JSON_VALUES = (
    None,
    True,
    -1,
    0,
    1 << 70,
    1.5,
    float("nan"),
    "",
    "x",
    "../x",
    "\0",
    "\udcff",
    [],
    [[]],
    [None],
    {},
    {"a": 1},
)
SOURCE = '#include "v.h"\ntemplate <int N> int add(float* x, int n) { return x[0] += N + n + V; }'


def damaged_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 4, 30])):
        # The tables of ELF and zip files are at their ends.
        at = rng.choice(
            [rng.randrange(len(data)), rng.randrange(min(64, len(data))), -rng.randrange(min(2000, len(data))) - 1]
        )
        data[at] = rng.choice([0, 255, rng.randrange(256)])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def damaged_json(rng, value):
    """One value somewhere in it is replaced or removed."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.05:
        return rng.choice(JSON_VALUES)
    copy = value.copy()
    key = rng.choice([*copy] if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = damaged_json(rng, copy[key])
    return copy


def damaged_document(rng, data):
    return damaged_bytes(rng, data) if rng.random() < 0.2 else json.dumps(damaged_json(rng, json.loads(data))).encode()


def words(rng, choices, most):
    return "".join(rng.choice(choices) + rng.choice(["", " "]) for _ in range(rng.randrange(most)))


def fuzz_scan(folder):
    samples = [path.read_text() for path in sorted((ROOT / "examples").rglob("*.c*")) if path.suffix != ".pyc"]

    def attempt(rng):
        sample = rng.choice(samples)
        cut = rng.randrange(len(sample))
        text = (sample[:cut] + words(rng, CPP_WORDS, 40) + sample[cut:] * rng.randrange(2)).encode()
        source = Source("_kjtext/a", rng.choice(["c", "c++", "cuda"]), text)
        requests = glue.plain_requests(source, rng.random() < 0.5)
        glue.bindings(source, requests)
        requests += [glue.Binding(f"{item.name}<1>") for item in scan.declarations(text) if item.template]
        search = suggestions.Search([text], [text])
        confirmation.bindings(source, requests, list(map(search.suggestions, requests)), ())
        scan.has_state(text), scan.instantiations(text), observation.parse_depfile(text, True)

    return attempt


def fuzz_flags(folder):
    def attempt(rng):
        text = words(rng, FLAG_WORDS, 6)
        write(folder, {"flags.rsp": os.fsencode(words(rng, FLAG_WORDS, 12))})
        option = rng.choice(["flags", "link_flags", "libraries", "include_dirs", "std", "arch", "compiler", "defines"])
        value = rng.choice(
            [[text, words(rng, FLAG_WORDS, 3)], [f"@{folder}/flags.rsp"], text, {text: text}, rng.choice(JSON_VALUES)]
        )
        for read in (
            lambda: kj.inline("", **{option: value}),
            lambda: targets.parse(targets.as_torch_means(text), "arch="),
            lambda: template_args.split_name(text),
            lambda: kj.inline("")[text],
        ):
            with contextlib.suppress(kj.Error):
                read()

    return attempt


def fuzz_elf(folder):
    """Only the reader is tried. The system's loader promises nothing about a damaged library."""
    library = kj.inline("void call_kernel(float* x, int n) {}").call_kernel.compile().path.read_bytes()
    cubin = (
        kj.inline("__global__ void __cluster_dims__(2) k() {}", "cuda", arch=90).kernel().compile().path.read_bytes()
    )

    def attempt(rng):
        clusters.required(damaged_bytes(rng, cubin), "_Z1kv", 90)
        ascend._entry_in(damaged_bytes(rng, library), "a.so")

    return attempt


def use(folder, **env):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, str(value))
        add = kj.load(folder / "a.cpp").add
        assert add[2](np.zeros(1, "float32"), 3) == 105
        return kj.tune(add, [{"template": 2}], np.zeros(1, "float32"), 3, repeat=1, quiet=True)


def recorded_project(folder):
    write(folder, {"a.cpp": SOURCE, "v.h": "#define V 100"})
    use(folder, KILNJIT_RECORD=folder / "run.jsonl", KILNJIT_CACHE_DIR=folder / "cache")


def fuzz_cache(folder):
    recorded_project(folder)
    files = {path: path.read_bytes() for path in sorted((folder / "cache").rglob("*.json"))}
    shutil.copytree(folder / "cache", folder / "whole")

    def attempt(rng):
        shutil.rmtree(folder / "cache")
        shutil.copytree(folder / "whole", folder / "cache")
        path = rng.choice([*files])
        path.write_bytes(damaged_document(rng, files[path]))
        try:
            assert use(folder, KILNJIT_CACHE_DIR=folder / "cache").candidate == {"template": 2}
        except kj.Error as error:
            raise AssertionError("damage to the cache must be a miss, and no error") from error

    return attempt


def fuzz_record(folder):
    recorded_project(folder)
    lines = (folder / "run.jsonl").read_bytes().splitlines()

    def attempt(rng):
        path = str(write(folder, {"damaged.jsonl": damaged_document(rng, rng.choice(lines))}))
        items, _, found = record_reader.read(path)
        for item in items:
            record_reader.recipe_of(item, path, settings.read()).facts()
        for choice in found:
            choices.write(settings.read(), choice)

    return attempt


def fuzz_bundle(folder):
    recorded_project(folder)
    kj.prebuild(folder / "run.jsonl", bundle=folder / "whole.kjb")
    with zipfile.ZipFile(folder / "whole.kjb") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    documents = [name for name, data in members.items() if data.startswith(b"{")]

    def attempt(rng):
        chosen, path = rng.choice(documents), folder / f"{rng.random()}.kjb"
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, damaged_document(rng, data) if name == chosen else data)
        try:
            use(folder, KILNJIT_BUNDLE=path, KILNJIT_CACHE_DIR=folder / "cache", CPATH=folder)
        finally:
            path.unlink()

    return attempt


def fuzz_capture(folder):
    recorded_project(folder)
    with kj.capture(folder / "captures"):
        kj.load(folder / "a.cpp").add[2](np.zeros(1, "float32"), 3)
    (capture,) = (folder / "captures").iterdir()
    whole = (capture / "manifest.json").read_bytes()

    def attempt(rng):
        (capture / "manifest.json").write_bytes(damaged_document(rng, whole))
        shutil.rmtree(folder / "exported", ignore_errors=True)
        capture_folder.read(str(capture))
        export.export(str(capture), str(folder / "exported"))

    return attempt


def fuzz_suggestions(folder):
    recorded_project(folder)
    names = ["template", "grid", "block", "smem", "cluster", "defines", "flags", 3, None]

    def attempt(rng):
        candidate = rng.choice([{rng.choice(names): rng.choice(JSON_VALUES)}, rng.choice(JSON_VALUES)])
        entry = (
            kj.load(folder / "a.cpp", lang="cuda", arch=90).kernel("add")
            if rng.random() < 0.5
            else kj.load(folder / "a.cpp").add
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KILNJIT_COMPILE", "forbid")
            kj.tune(entry, rng.choice([[candidate], candidate]), np.zeros(1, "float32"), 3, repeat=1, quiet=True)

    return attempt


# Each fuzzer, with its share of the rounds: some take microseconds, and some start a compiler.
FUZZERS = {
    fuzz_scan: 10, fuzz_flags: 10, fuzz_elf: 10, fuzz_record: 5, fuzz_capture: 2, fuzz_suggestions: 2, fuzz_bundle: 1, fuzz_cache: 0.3
}  # fmt: skip


def fuzz(fuzzer, folder, rounds):
    attempt = fuzzer(folder)
    for seed in range(int(rounds * FUZZERS[fuzzer])):
        try:
            with warnings.catch_warnings(action="ignore"):
                attempt(random.Random(seed))
        except kj.Error as error:
            assert re.search(r"\w", str(error))
        except BaseException as error:
            error.add_note(f"{fuzzer.__name__} met this with seed {seed}.")
            raise


@pytest.mark.parametrize("fuzzer", FUZZERS)
def test_damaged_input_raises_only_kilnjits_errors(project, cache, fuzzer):
    fuzz(fuzzer, project, 100)


if __name__ == "__main__":
    for fuzzer in FUZZERS:
        if fuzzer.__name__.endswith(tuple(sys.argv[2:] or [""])):
            with tempfile.TemporaryDirectory() as folder:
                os.environ["KILNJIT_CACHE_DIR"] = f"{folder}/shared-cache"
                fuzz(fuzzer, Path(folder), int(sys.argv[1]))
            print(f"{fuzzer.__name__}: {int(int(sys.argv[1]) * FUZZERS[fuzzer]):,} inputs raised only kj.Error")
