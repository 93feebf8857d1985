"""A bundle misses when a wrapper, or a file that the source names in full, would give other code."""

import pytest

import kilnjit as kj
from tests.helpers import run, script, write

SOURCE = "int f() { return V; }"


@pytest.fixture
def bundle(tmp_path, cache, monkeypatch):
    """Bundles a source, and gives a function that returns its result from the bundle, or why the bundle misses."""

    def make(source=SOURCE):
        kj.precompile([kj.inline(source).f], bundle=tmp_path / "f.kjb")
        code = f"""
            sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.posix_spawn") and print("started"))
            try:
                print(kj.inline({source!r}).f())
            except kj.NotPrebuiltError as error:
                print(error)
        """
        deployed = {
            "KILNJIT_BUNDLE": tmp_path / "f.kjb",
            "KILNJIT_COMPILE": "forbid",
            "KILNJIT_CACHE_DIR": tmp_path / "empty",
        }
        return lambda **env: run(code, env=deployed | env)

    return make


def test_an_edited_wrapper_misses_and_an_absent_one_hits(project, bundle, monkeypatch):
    wrapper = script(project / "cxx", 'exec g++ -DV=1 "$@"')
    monkeypatch.setenv("CXX", str(wrapper))
    served = bundle()
    assert served() == "1"
    assert served(CXX=script(project / "moved/cxx", 'exec g++ -DV=1 "$@"')) == "1"
    assert "the flags that CXX adds through a wrapper changed" in served(CXX="g++")
    script(wrapper, 'exec g++ -DV=2 "$@"')
    assert f"was made before {wrapper} changed" in served()
    wrapper.unlink()
    assert served(PATH="/nowhere") == "1"


def test_a_new_wrapper_misses_only_if_it_adds_flags(project, bundle):
    served = bundle("int f() { return 1; }")
    assert served(CXX=script(project / "plain", 'exec g++ "$@"')) == "1"
    assert "the flags that CXX adds" in served(CXX=script(project / "fast", 'exec g++ -ffast-math "$@"'))


def test_what_a_wrapper_reads_counts(project, bundle, monkeypatch):
    write(project, {"value": "1"})
    monkeypatch.setenv("CXX", str(script(project / "cxx", f'exec g++ -DV=$(cat {project}/value)+$MORE "$@"')))
    monkeypatch.setenv("MORE", "10")
    served = bundle()
    assert served() == "11"
    assert "the variable MORE, which the wrapper in CXX reads, changed" in served(MORE="20")
    write(project, {"value": "2"})
    assert f"{project}/value changed" in served()


def test_a_file_that_appears_at_a_probed_absolute_path_misses(project, bundle):
    path = project / "absent/config.h"
    served = bundle(f'#if __has_include("{path}")\n#define V 2\n#else\n#define V 1\n#endif\n{SOURCE}')
    assert served() == "1"
    write(project, {"absent/config.h": ""})
    assert f"{path} appeared" in served()
