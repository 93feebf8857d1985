import re

import pytest

from tests.helpers import ROOT, run


def test_the_readmes_first_example_prints_what_it_says():
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    assert run(code) == code.rpartition("# ")[2].strip()


def test_the_demo_runs_with_or_without_a_gpu():
    said = run("import runpy; runpy.run_path(sys.argv[1])", ROOT / "examples/demo.py")
    assert "[1. 3. 5. 7.]" in said and "compiled add<float, 256>" in said
    assert "There is no GPU" in said or "[ 2.  6. 10. 14.]" in said


@pytest.mark.parametrize("page", ["torch", "capture"])
def test_a_pages_examples_run_in_order(page, tmp_path):
    """Blocks marked `python` run. Those marked `py` are fragments."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    assert any("assert " in block for block in blocks)
    assert run("\n".join([*blocks, "print('done')"]), cwd=tmp_path).endswith("done")
