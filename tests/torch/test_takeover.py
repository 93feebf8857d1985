"""`use_for_cpp_extension` and `kilnjit run`. The sources leave out torch/extension.h, which takes half a minute."""

import functools
import inspect
import json
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import types
import venv

import pytest
import torch
from torch.utils import cpp_extension
from torch.utils.cpp_extension import load as imported_earlier

import kilnjit as kj
from kilnjit.torch import _takeover, use_for_cpp_extension
from tests.helpers import cli, environment, run, write
from tests.torch.test_extensions import MODULE

pytestmark = pytest.mark.slow

OPERATOR = """
#include <torch/library.h>
static int64_t answer() { return %d; }
TORCH_LIBRARY(%s, m) { m.def("answer", &answer); }
"""
REPORT = "import json, sys; print(json.dumps([__name__, sys.argv, sys.path, sorted(sys.modules)]))"
IS_REDIRECTED = "from torch.utils.cpp_extension import load; print(hasattr(load, '__wrapped__'))"
# This torch imports at once, and its functions say that they are torch's own.
FAKE_TORCH = {
    "torch/__init__.py": "",
    "torch/utils/__init__.py": "",
    "torch/utils/cpp_extension.py": "def load(name): return 'torch'\ndef load_inline(name): return 'torch'",
}


@pytest.fixture(autouse=True)
def _undone_afterwards(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    yield
    use_for_cpp_extension(False)


@pytest.fixture
def redirected():
    use_for_cpp_extension()


def module_source(value):
    return f"{MODULE}\nint value() {{ return {value}; }}"


def load_source(folder, name, text, **keywords):
    return cpp_extension.load(name, [str(write(folder, {f"{name}.cpp": text}))], **keywords)


def other_torch(parameters):
    """Return a redirected module whose functions have these parameters, and return "torch" if they are reached."""
    module = types.ModuleType("other")
    exec(f"def load({parameters}): return 'torch'\ndef load_inline(): pass", vars(module))
    _takeover.patch(module)
    return module


def python(*args, program=sys.executable, env=None, **options):
    return subprocess.run([program, *map(str, args)], env=environment(env), capture_output=True, text=True, **options)


def test_references_that_were_taken_earlier_are_redirected(project, spy):
    partial = functools.partial(imported_earlier, "taken_earlier")
    use_for_cpp_extension()
    compiles = kj.stats().compiles
    assert partial([str(write(project, {"a.cpp": module_source(3)}))]).value() == 3
    assert kj.stats().compiles > compiles


def test_the_functions_keep_their_signatures_and_can_be_pickled():
    signature = inspect.signature(cpp_extension.load_inline)
    use_for_cpp_extension()
    assert inspect.signature(cpp_extension.load_inline) == signature
    assert pickle.loads(pickle.dumps(cpp_extension.load)) is cpp_extension.load


@pytest.mark.parametrize("search_path", [None, "/a::b"])
def test_false_undoes_everything_however_often_it_was_enabled(search_path, monkeypatch):
    def state():
        return cpp_extension.load.__code__, dict(vars(cpp_extension.load)), list(sys.meta_path), dict(os.environ)

    monkeypatch.delenv("PYTHONPATH", raising=False)
    if search_path:
        monkeypatch.setenv("PYTHONPATH", search_path)
    before = state()
    use_for_cpp_extension()
    use_for_cpp_extension()
    use_for_cpp_extension(False)
    assert state() == before


def test_another_librarys_wrapper_stays_in_place(monkeypatch):
    wrapper = functools.wraps(imported_earlier)(lambda *args: imported_earlier(*args))
    monkeypatch.setattr(cpp_extension, "load", wrapper)
    use_for_cpp_extension()
    assert cpp_extension.load is wrapper
    assert hasattr(imported_earlier, "__wrapped__")


def test_a_replaced_function_is_left_with_a_warning(monkeypatch):
    monkeypatch.setattr(cpp_extension, "load", lambda: None)
    with pytest.warns(RuntimeWarning, match="load has been replaced"):
        use_for_cpp_extension()


OLD_PARAMETERS = """name, sources, extra_cflags=None, extra_cuda_cflags=None, extra_ldflags=None,
    extra_include_paths=None, build_directory=None, is_python_module=True"""


def test_positional_arguments_follow_the_installed_torch(project):
    source = write(project, {"a.cpp": "#include <six.h>\n" + module_source("SIX"), "include/six.h": "#define SIX 6"})
    module = other_torch(OLD_PARAMETERS).load("positional", [source], None, None, ["-lm"], [project / "include"])
    assert module.value() == 6


def test_a_keyword_of_a_newer_torch_goes_to_torch_only_if_it_is_used(project, capsys):
    newer = other_torch(f"{OLD_PARAMETERS}, with_magic=False")
    source = write(project, {"a.cpp": module_source(1)})
    assert newer.load("newer", [source], with_magic=False).value() == 1
    assert newer.load("newer", [source], with_magic=True) == "torch"
    assert "with_magic" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "file", "keywords"),
    [
        ("sycl", "a.sycl", {}),
        ("sycl", "a.cpp", {"with_sycl": True}),
        ("odd-name", "a.cpp", {}),
        ("shell", "a.cpp", {"extra_cflags": ["`echo -DA`"]}),
    ],
)
def test_what_kilnjit_does_not_support_goes_to_torch(name, file, keywords, project):
    other = other_torch(f"{OLD_PARAMETERS}, with_sycl=None")
    assert other.load(name, [write(project, {file: ""})], **keywords) == "torch"


def test_rocm_goes_to_torch(project, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert other_torch(OLD_PARAMETERS).load("rocm", [write(project, {"a.cpp": ""})]) == "torch"


def private_arguments(**given):
    """Return every argument of the installed torch's `_jit_compile`. Those that are not given are None."""
    return {name: given.get(name) for name in inspect.signature(cpp_extension._jit_compile).parameters}


def test_torchs_private_function_is_redirected(redirected, project):
    sources = [str(write(project, {"a.cpp": module_source(4)}))]
    arguments = private_arguments(name="private", sources=sources, build_directory=str(project), is_python_module=True)
    assert cpp_extension._jit_compile(*arguments.values()).value() == 4
    assert not (project / "build.ninja").exists()


def test_a_private_call_for_another_torch_raises_the_error_that_gsplat_looks_for(redirected):
    with pytest.raises(TypeError, match=r"_jit_compile\(\) missing"):
        cpp_extension._jit_compile("private", [])


def test_a_new_parameter_of_the_private_function_goes_to_torch_only_if_it_is_used(project):
    newer = types.ModuleType("newer")
    exec("def _jit_compile(name, sources, with_magic, is_python_module): return 'torch'", vars(newer))
    _takeover.patch(newer)
    sources = [write(project, {"a.cpp": module_source(5)})]
    assert newer._jit_compile("newer_private", sources, None, True).value() == 5
    assert newer._jit_compile("newer_private", sources, True, True) == "torch"


def test_a_build_that_was_handed_to_torch_stays_with_torch(redirected, project, monkeypatch):
    def fail(**_):
        raise RuntimeError("torch's build")

    monkeypatch.setattr(cpp_extension, "_write_ninja_file_and_build_library", fail)
    # kilnjit refuses this inline source, but would accept the file main.cpp that torch makes of it.
    with pytest.raises(RuntimeError, match="torch's build"):
        cpp_extension.load_inline("handed_back", 'auto name = "cuda.cu";', no_implicit_headers=True)
    sources = [str(write(project, {"a.cpp": module_source(6)}))]
    arguments = private_arguments(name="later", sources=sources, build_directory=str(project), is_python_module=True)
    assert cpp_extension._jit_compile(**arguments).value() == 6


def test_wrong_calls_raise_torchs_errors(redirected):
    with pytest.raises(TypeError, match="unexpected keyword argument 'bogus'"):
        cpp_extension.load("wrong", [], bogus=1)
    with pytest.raises(FileNotFoundError):
        cpp_extension.load("wrong", ["missing.cpp"])


def test_a_failed_build_is_a_runtime_error_that_can_cross_processes(redirected, project):
    with pytest.raises(RuntimeError, match=r"(?s)Error building extension 'broken'.*oops") as caught:
        load_source(project, "broken", "int x = oops;")
    assert isinstance(caught.value, kj.CompileError)
    assert "oops" in pickle.loads(pickle.dumps(caught.value)).log


@pytest.mark.parametrize(("is_python_module", "error"), [(True, ImportError), (False, OSError)])
def test_a_failed_load_raises_what_torch_raises(is_python_module, error, redirected, project):
    with pytest.raises(error, match="nothing defines"):
        load_source(project, "unloadable", "extern int gone; int x = gone;", is_python_module=is_python_module)


def test_a_module_is_in_sys_modules_and_in_torchs_default_folder(redirected, project, tmp_path):
    module = load_source(project, "in_default", module_source(2))
    assert sys.modules["in_default"] is module
    assert module.__file__ == str(tmp_path / "extensions/in_default/in_default.so")


def test_the_build_directory_gets_the_library_and_is_no_cache(redirected, project, tmp_path, spy):
    for folder in (tmp_path / "first", tmp_path / "second"):
        load_source(project, "placed", module_source(2), build_directory=str(folder))
        assert os.listdir(folder) == ["placed.so"]
    assert spy.compiles() == 1


def test_a_build_directory_that_cannot_be_written_is_no_obstacle(redirected, project):
    file = write(project, {"file": ""})
    assert load_source(project, "unplaced", module_source(2), build_directory=f"{file}/folder").value() == 2


def test_torch_does_not_take_kilnjits_library_for_its_own(project):
    source = write(project, {"a.cpp": 'extern "C" int value() { return VALUE; }'})
    code = """
        import ctypes, kilnjit.torch
        from torch.utils.cpp_extension import load
        kilnjit.torch.use_for_cpp_extension(sys.argv[2] == "2")
        print(ctypes.CDLL(load("shared", [sys.argv[1]], [f"-DVALUE={sys.argv[2]}"], is_python_module=False)).value())
    """
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    if not python("-c", "import shutil; print(shutil.which('ninja') or '', end='')", env=env).stdout:
        pytest.skip("needs ninja")
    assert [run(code, source, value, env=env) for value in (1, 2, 1)] == ["1", "2", "1"]


def test_headers_and_relative_flags_are_found_in_the_build_directory(redirected, project):
    write(project, {"four.h": "#define FOUR 4", "include/five.h": "#define FIVE 5"})
    text = '#include "four.h"\n#include <five.h>\n' + module_source("FOUR * FIVE + sizeof(TEXT)")
    flags = ["-Iinclude", """-DTEXT='"a b"'"""]
    module = cpp_extension.load_inline(
        "beside", text, extra_cflags=flags, build_directory=str(project), no_implicit_headers=True
    )
    assert module.value() == 24


def test_a_standalone_program_is_in_the_build_folder(redirected, project, tmp_path):
    program = load_source(project, "program", "int main() { return 7; }", is_python_module=False, is_standalone=True)
    assert program == str(tmp_path / "extensions/program/program")
    assert subprocess.run([program]).returncode == 7


def test_operators_survive_a_second_load_of_the_file_and_another_extension_of_that_name(project):
    code = """
        import torch, kilnjit.torch
        from torch.utils.cpp_extension import load
        kilnjit.torch.use_for_cpp_extension()
        for source in sys.argv[1:]:
            path = load("operators", [source], is_python_module=False)
            assert path == os.environ["TORCH_EXTENSIONS_DIR"] + "/operators/operators.so"
            assert path in torch.ops.loaded_libraries
            torch.ops.load_library(path)
        print(torch.ops.first.answer(), torch.ops.second.answer())
    """
    files = {"a.cpp": OPERATOR % (1, "first"), "b.cpp": OPERATOR % (2, "second"), "c.cpp": OPERATOR % (3, "second")}
    write(project, files)
    assert run(code, *(project / name for name in files)) == "1 3"


def test_torch_is_redirected_when_it_is_imported_later(project):
    write(project, FAKE_TORCH)
    code = f"""
        import importlib.util, kilnjit.torch
        kilnjit.torch.use_for_cpp_extension()
        assert "torch" not in sys.modules
        assert importlib.util.find_spec("torch.utils.cpp_extension")
        {IS_REDIRECTED}
    """
    assert run(code, cwd=project) == "True"


def test_children_of_every_kind_are_redirected(project):
    program = f"""
        import multiprocessing, subprocess, sys

        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                child = multiprocessing.get_context(method).Process(target=exec, args=({IS_REDIRECTED!r}, {{}}))
                child.start()
                child.join()
            subprocess.run([sys.executable, "-c", {IS_REDIRECTED!r}], cwd=sys.path[0])
    """
    script = write(project, {"main.py": textwrap.dedent(program), **FAKE_TORCH})
    assert cli("run", script).split() == ["True"] * 4


def test_a_child_can_undo_it_for_itself_and_its_children(redirected, project):
    write(project, FAKE_TORCH)
    code = f"""
        import subprocess, kilnjit.torch
        kilnjit.torch.use_for_cpp_extension(False)
        subprocess.run([sys.executable, "-c", {IS_REDIRECTED!r}])
        {IS_REDIRECTED}
    """
    assert run(code, cwd=project).split() == ["False", "False"]


def test_the_ranks_of_torchrun_share_one_compile(project, spy):
    program = """
        import os, sys
        from torch.utils.cpp_extension import load
        os.write(1, b"%d " % load("ranks", [sys.argv[1]]).value())
    """
    script = write(project, {"main.py": textwrap.dedent(program), "a.cpp": module_source(8)})
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    assert cli("run", "-m", *torchrun, "--local-addr=127.0.0.1", script, project / "a.cpp").split() == ["8", "8"]
    assert spy.compiles() == 1


def test_an_existing_sitecustomize_still_runs(project):
    write(project, {"site/sitecustomize.py": "print('customised'); VALUE = 5"})
    script = write(project, {"main.py": "import sitecustomize; print(sitecustomize.VALUE)"})
    # The first line comes from the process of the command itself, before it becomes the script's.
    output = cli("run", script, env={"PYTHONPATH": project / "site", "PYTHONUNBUFFERED": 1})
    assert output.split() == ["customised", "customised", "5"]


def test_a_python_without_kilnjit_runs_untouched(redirected, project, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    write(project, FAKE_TORCH)
    finished = python("-W", "error", "-c", IS_REDIRECTED, program=tmp_path / "bare/bin/python", cwd=project)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "False\n", "")


@pytest.mark.parametrize("target", [["tools/report.py"], ["-m", "tools.report"], ["tools"], ["-"]])
def test_run_gives_the_script_what_python_gives_it(target, project):
    write(project, {"tools/report.py": REPORT, "tools/__main__.py": REPORT})
    args = [*target, "--help", "-m", "--", "a b", "$HOME", "*", "", "--version"]
    *expected, usual_modules = json.loads(python(*args, cwd=project, input=REPORT).stdout)
    *found, modules = json.loads(python("-m", "kilnjit", "run", *args, cwd=project, input=REPORT).stdout)
    assert found == expected
    assert set(modules) - set(usual_modules) == {"_kilnjit_import_hook"}


@pytest.mark.parametrize(
    ("code", "status"),
    [("raise SystemExit(42)", 42), ("1 / 0", 1), ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM)],
)
def test_run_ends_as_the_script_does(code, status, project):
    cli("run", write(project, {"main.py": code}), status=status)


def test_run_names_a_missing_script():
    assert "the script missing.py does not exist" in cli("run", "missing.py", status=2)
