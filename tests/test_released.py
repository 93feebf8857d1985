"""A program that follows the manual of a release keeps working. tests/releases has what each manual shows."""

import json
from typing import NamedTuple

import pytest

from tests import interface
from tests.helpers import ROOT, finish, start


@pytest.fixture(params=sorted((ROOT / "tests/releases").glob("*.json")), ids=lambda path: path.stem)
def release(request):
    return json.loads(request.param.read_text())


def breaks(old, new):
    """Return the parameters that make a call which fitted the old ones fail, or mean something else."""
    if old is None:
        return []
    if new is None:
        return old
    # The manual has not shown the name of every parameter.
    old = [item if item["name"] else item | {"name": _name_at(new, index)} for index, item in enumerate(old)]
    old_positional = [item for item in old if item["kind"] in interface.POSITIONAL]
    moved = [item for index, item in enumerate(old_positional) if new[index : index + 1] != [item]]
    lost = [item for item in old if item not in new and "VAR" not in item["kind"]]
    lost += [item for item in old if item["kind"] not in {other["kind"] for other in new}]
    newly_required = [item for item in new if item not in old and item["default"] is None and "VAR" not in item["kind"]]
    return moved + lost + newly_required


def _name_at(parameters, index):
    return parameters[index]["name"] if index < len(parameters) else None


def test_the_comparison_notices_each_kind_of_break():
    def parameters(function):
        return interface.parameters_of(function)

    old = parameters(lambda a, b=1, *, c=2: None)
    assert not breaks(old, parameters(lambda a, b=1, d=0, *, e=3, c=2: None))
    assert breaks(old, parameters(lambda a, d=0, b=1, *, c=2: None))
    assert breaks(old, parameters(lambda a, b=1, *, c=3: None))
    assert breaks(old, parameters(lambda a, b=1: None))
    assert breaks(old, parameters(lambda a, b=1, *, c=2, e: None))


def test_every_name_keeps_its_parameters_members_and_bases(release):
    today = interface.names()
    for name, old in release["names"].items():
        new = today[name]
        assert breaks(old.get("parameters"), new.get("parameters")) == [], name
        assert set(old.get("bases", ())) <= set(new.get("bases", ())), name
        for member, parameters in old.get("members", {}).items():
            assert breaks(parameters, new["members"][member]) == [], f"{name}.{member}"


def test_every_command_keeps_its_arguments_and_flags(release):
    today = interface.commands()
    for command, old in release["commands"].items():
        new = today[command]
        assert new["argument_count"] >= old["argument_count"], command
        assert set(old["flags"]) <= set(new["flags"]), command
        assert new["required_count"] <= old["required_count"], command


def test_every_option_and_variable_is_still_read(release):
    assert set(release["options"]) <= set(interface.options())
    assert set(release["variables"]) <= set(EFFECTS)  # The next test runs each of these.


class Effect(NamedTuple):
    """`code` prints `sign` if the variable has this value, and not if it is unset. `others` are set both times."""

    value: str
    code: str
    sign: str
    others: tuple[tuple[str, str], ...] = ()


PROGRAM = """
import glob
from array import array
lib = kj.inline("void f(void) {}", "c")
naps = kj.inline("int usleep(unsigned); void nap(int micros) { usleep(micros); }", "c")
def show(pattern):
    print(len(glob.glob(pattern, recursive=True)), "found")
try:
    exec(sys.argv[1])
except kj.Error as error:
    print(error)
"""
EVICT = """
lib.f(), naps.nap(1)
print("cached:", kj.inline("void f(void) {}", "c").f.compile().cached)
"""
TUNE = """
fill = kj.inline("template <int N> void fill(const float* x, float* y, int n) { while (n--) y[n] = x[n]; }").fill
import numpy
kj.op(fill, "x[n] -> y[n]", tune=[{"N": 1}, {"N": 2}])(numpy.ones(1, "float32"))
show("kilnjit/choices/*")
"""
LAUNCHER = """
import subprocess
from tests.packages.programs import toolkit
with open("k.cu", "w") as file:
    file.write("__global__ void k() {}")
subprocess.run([sys.executable, "-m", "kilnjit", "cc", toolkit().nvcc, "-c", "k.cu"], check=True)
print("device text:", b"kjtext" in open("k.o", "rb").read())
"""
CALL_TWICE = "naps.nap(1); naps.nap(2); show('captures/*/manifest.json')"
CAPTURING = (("KILNJIT_CAPTURE", "captures"),)
SHARING = (("KILNJIT_REMOTE", "remote"),)
UPLOAD = "lib.f(); show('remote/*/*')"
EFFECTS = {
    "KILNJIT_ARCH": Effect(
        "86", "print(kj.inline('__global__ void k() {}', 'cuda').kernel().compile().ptx)", ".target sm_86"
    ),
    "KILNJIT_BUNDLE": Effect("absent.kjb", "lib.f()", "absent.kjb"),
    "KILNJIT_CACHE_DIR": Effect("mine", "print(lib.f.compile().path)", "/mine/"),
    "KILNJIT_CACHE_FILES": Effect("1", EVICT, "cached: False"),
    "KILNJIT_CACHE_SIZE": Effect("1", EVICT, "cached: False"),
    "KILNJIT_CAPTURE": Effect("captures", CALL_TWICE, "2 found"),
    "KILNJIT_CAPTURE_COUNT": Effect("1", CALL_TWICE, "1 found", CAPTURING),
    "KILNJIT_CAPTURE_MATCH": Effect("other*", CALL_TWICE, "0 found", CAPTURING),
    "KILNJIT_CAPTURE_SIZE": Effect("1", CALL_TWICE, "0 found", CAPTURING),
    "KILNJIT_CAPTURE_SKIP": Effect("1", CALL_TWICE, "1 found", CAPTURING),
    "KILNJIT_CHECK": Effect(
        "1", "kj.inline('int f(const int* x) { return x[1]; }', 'c').f(array('i', [0]))", "past the end"
    ),
    "KILNJIT_CHECK_TIMEOUT": Effect("1", "print(kj.check(naps.nap, 1_100_000))", "had not finished after 1 s"),
    "KILNJIT_COMPILE": Effect("forbid", "lib.f()", "forbid"),
    "KILNJIT_FULL_BUILD": Effect(
        "maybe", "kj.inline('__global__ void k() {}', 'cuda', arch=90).kernel().compile()", "must be 0 or 1"
    ),
    "KILNJIT_KERNELS": Effect("on-demand", LAUNCHER, "device text: True"),
    "KILNJIT_LOG": Effect("info", "lib.f()", "kilnjit: "),
    "KILNJIT_RECORD": Effect("run.jsonl", "lib.f(); show('run.jsonl')", "1 found"),
    "KILNJIT_REMOTE": Effect("remote", UPLOAD, "1 found"),
    "KILNJIT_REMOTE_KEY": Effect(
        "secret", "os.mkdir('remote'); os.chmod('remote', 0o777); " + UPLOAD, "1 found", SHARING
    ),
    "KILNJIT_REMOTE_READONLY": Effect("1", UPLOAD, "0 found", SHARING),
    "KILNJIT_REMOTE_TIMEOUT": Effect("soon", UPLOAD, "must be a positive whole number", SHARING),
    "KILNJIT_TIMEOUT": Effect("0.000001", "lib.f()", "timed out"),
    "KILNJIT_TUNE": Effect("off", TUNE, "0 found"),
}


def test_every_variable_that_the_source_reads_has_an_effect_to_test():
    assert set(EFFECTS) == set(interface.variables())


@pytest.mark.parametrize("name", EFFECTS)
def test_a_variable_has_its_effect(name, tmp_path):
    effect = EFFECTS[name]

    def output(folder, value):
        folder.mkdir()
        env = {"KILNJIT_CACHE_DIR": None, "XDG_CACHE_HOME": folder, **dict(effect.others), name: value}
        return "".join(finish(start(PROGRAM, effect.code, cwd=folder, env=env)))

    assert effect.sign in output(tmp_path / "set", effect.value)
    assert effect.sign not in output(tmp_path / "unset", None)
