"""Builds the libraries in sources/, and runs their cases on the stand-in runtime or on a GPU."""

import functools
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from kilnjit._system import settings
from kilnjit._system.elf import Elf
from kilnjit._toolchains.cuda import toolkits
from tests.helpers import ROOT, environment, finish, write

SOURCES = Path(__file__).with_name("sources")
MARK = 0x5EED5EED  # See sources/harness.h.
SM_90 = ("-arch=sm_90",)
TWO_TARGETS = ("-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=sm_90")
# The stand-in runtime cannot read compressed code.
NVCC_FLAGS = ("--no-compress", "--extended-lambda", "-Xcompiler=-fPIC")
FORBID = {"KILNJIT_COMPILE": "forbid"}
ON_DEMAND = {"KILNJIT_KERNELS": "on-demand"}


class Toolkit(NamedTuple):
    nvcc: str
    home: Path
    include: Path
    cudart: Path
    release: str

    @property
    def link_flags(self):
        return [str(self.cudart), f"-Wl,-rpath,{self.cudart.parent}"]


@functools.cache
def toolkit():
    """Ask nvcc where its toolkit is, since the program on PATH may be a wrapper."""
    nvcc = next(each.nvcc[0] for each in toolkits.search(settings.read()) if each.nvcc)
    plan = execute(nvcc, "-dryrun", "-E", "-x", "cu", "/dev/null").stderr
    home = Path(re.search(r"_HERE_=(.*)", plan)[1]).resolve().parent
    include = Path(re.search(r'INCLUDES="-I([^"]+)"', plan)[1]).resolve()
    cudart = next(include.parent.glob("lib*/libcudart.so.1[0-9]"))
    release = re.search(r"release (\d+\.\d+)", execute(nvcc, "--version").stdout)[1]
    return Toolkit(str(home / "bin/nvcc"), home, include, cudart, release)


def execute(*command, env=None, status=0, **options):
    finished = subprocess.run(list(map(str, command)), env=environment(env), capture_output=True, text=True, **options)
    assert status in (None, finished.returncode), finished.stdout + finished.stderr
    return finished


def kilnjit(*arguments, **options):
    return execute(sys.executable, "-m", "kilnjit", *arguments, **options)


class Library(NamedTuple):
    path: Path
    objects: list[Path]
    messages: str  # What the compiles printed.


def build_library(folder, *names, flags=SM_90, kernels="on-demand", may_speak=False):
    """`kernels` is the value of KILNJIT_KERNELS, or None for a build in which kilnjit takes no part."""
    objects = [folder / f"{name}.o" for name in names]
    messages = ""
    for name, output in zip(names, objects, strict=True):
        if name.endswith(".cu"):
            command = [toolkit().nvcc, *NVCC_FLAGS, *flags]
        else:
            macros = [flag for flag in flags if flag.startswith("-D")]
            command = ["g++", "-fPIC", "-w", f"-I{toolkit().include}", *macros]
        command += ["-c", SOURCES / name, "-o", output]
        env = {"KILNJIT_KERNELS": kernels, "MAX_JOBS": 2}
        messages += (kilnjit("cc", *command, env=env) if kernels else execute(*command)).stderr
    assert may_speak or "kilnjit:" not in messages, messages  # Such as that it has compiled all the kernels.
    execute("g++", "-shared", "-pthread", *objects, *toolkit().link_flags, "-o", folder / "libcases.so")
    return Library(folder / "libcases.so", objects, messages)


def build_stand_in(folder):
    """Write the stand-in runtime as libcudart_static.a, and as a library to preload. Return the latter."""
    flags = ["-std=c++17", "-fPIC", "-Wall", "-Werror", "-isystem", toolkit().include]
    execute("g++", *flags, "-c", ROOT / "tests/fakes/libcudart.cpp", "-o", "runtime.o", cwd=folder)
    execute("ar", "rcs", "libcudart_static.a", "runtime.o", cwd=folder)
    # Preloading must not decide which libstdc++ a process gets.
    own_library = ["-static-libstdc++", "-Wl,--exclude-libs=ALL", "-Wl,-Bsymbolic"]
    execute("g++", "-shared", *own_library, "runtime.o", "-o", "libstand_in.so", cwd=folder)
    return folder / "libstand_in.so"


def importing_from(folder):
    return {"PYTHONPATH": f"{folder}:{environment()['PYTHONPATH']}"}


def hiding(folder, what):
    """Return the variables under which a new Python finds no "kilnjit", or its kilnjit finds no "toolkit"."""
    code = {
        "kilnjit": "import sys; sys.modules['kilnjit'] = None",
        "toolkit": "from kilnjit._toolchains.cuda import toolkits; toolkits.search = lambda *_: iter(())",
    }
    return importing_from(write(folder / f"without-{what}", {"sitecustomize.py": code[what]}).parent)


class Use(NamedTuple):
    """A runtime call that took a kernel or a variable, and the code that served it."""

    call: str
    symbol: str
    module: str
    target: str
    kernels: dict[str, bytes]  # The machine code or the PTX of each kernel and function in the module.

    @property
    def code(self):
        return self.kernels[self.symbol]

    @property
    def operations(self):
        """The opcodes of machine code: the first twelve bits of each instruction."""
        return [self.code[at] | (self.code[at + 1] & 15) << 8 for at in range(0, len(self.code), 16)]

    @property
    def has_its_body(self):
        return (MARK.to_bytes(4, "little") if self.target.startswith("sm") else b"%d" % MARK) in self.code


def kernels_in(image):
    if image.startswith(b"\x7fELF"):
        elf = Elf(image)
        return {each.name[6:]: bytes(elf.content(each)) for each in elf.sections if each.name.startswith(".text.")}
    return {name.decode(): code for name, code in re.findall(rb"\.entry (\w+)\((.*?)\n}", image, re.S)}


class Run(NamedTuple):
    out: str
    errors: str
    uses: list[Use]  # It is empty on a GPU.

    @property
    def failed(self):
        return re.findall(r"^failed: (\w+)", self.out, re.M)

    @property
    def compiled(self):
        """What kilnjit said that it was compiling."""
        return re.findall(r"^kilnjit: compiling (.*)", self.errors, re.M)

    @property
    def launches(self):
        return [use for use in self.uses if "Launch" in use.call]


class Running(NamedTuple):
    process: subprocess.Popen
    log: Path

    def finish(self, may_fail=False):
        """Check that each case passed, and that no call was served by a kernel without its body."""
        out, errors = finish(self.process)
        calls = self.log / "calls"
        lines = [line.split() for line in calls.read_text().splitlines()] if calls.exists() else []
        read = functools.cache(lambda name: kernels_in((self.log / name).read_bytes()))
        run = Run(out, errors, [Use(*line, read(".".join(line[2:]))) for line in lines])
        assert may_fail or not run.failed, errors
        assert [use.symbol for use in run.uses if use.symbol in use.kernels and not use.has_its_body] == []
        return run


class Runtime:
    """Runs programs on the stand-in runtime, or on the real one if `stand_in` is None."""

    def __init__(self, folder, stand_in):
        self._folder = folder
        self.stand_in = stand_in

    def start(self, command, env=None, devices="90"):
        log = Path(tempfile.mkdtemp(dir=self._folder))
        variables = {"LD_PRELOAD": self.stand_in, "STAND_IN_RUNTIME_LOG": log, "STAND_IN_DEVICES": devices}
        env = environment({**(variables if self.stand_in else {}), **(env or {})})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return Running(subprocess.Popen(list(map(str, command)), env=env, start_new_session=True, **pipes), log)

    def python(self, code, *arguments, **options):
        return self.start([sys.executable, "-c", code, *arguments], **options).finish()

    def run(self, library, *cases, may_fail=False, **options):
        return self.start(command_for(library.path, *cases), **options).finish(may_fail)


def command_for(library, *cases, flags=()):
    return [sys.executable, "-P", SOURCES / "run_cases.py", *flags, library, *cases]
