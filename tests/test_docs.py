import re

import pytest

from tests import docs, installs, interface
from tests.helpers import ROOT, run

pytestmark = pytest.mark.slow

ANYWHERE = ["calling", "capture", "debugging", "deployment", "operators", "torch", "tuning", "tutorial"]
ELSEWHERE = ["readme", "cuda", "migrating", "ascend"]  # In tests/gpu, and the last in tests/toolchains/ascend.


def test_the_readmes_examples_for_the_host_print_what_they_say():
    code, expected = installs.readme_examples()
    assert run(code).splitlines() == expected


def test_the_demo_runs_with_or_without_a_gpu():
    said = run("import runpy; runpy.run_path(sys.argv[1])", ROOT / "examples/demo.py")
    assert "[1. 3. 5. 7.]" in said and "compiled add<float, 256>" in said
    assert "There is no GPU" in said or "[ 2.  6. 10. 14.]" in said


@pytest.mark.parametrize("page", ANYWHERE)
def test_a_pages_examples_run_in_order(page, tmp_path):
    docs.run_page(page, tmp_path)


def test_every_page_with_code_is_run():
    assert {page for page in docs.PAGES if docs.blocks(page, "python|py|bash|cpp")} == {*ANYWHERE, *ELSEWHERE}
    assert not any(docs.blocks(page, "py") for page in docs.PAGES)


@pytest.mark.parametrize("page", docs.PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    path = docs.PAGES[page]
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", path.read_text(), flags=re.S)
    for file, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        text = (path.parent / file if file else path).read_text()
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-") for line in re.findall("^#.*", text, re.M)
        ]
        assert heading in ("", *headings), f"{file}#{heading}"


def listed_in(section):
    """Return the code spans in the first column of a section's table in the reference."""
    text = docs.PAGES["reference"].read_text().partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    first_cells = re.findall(r"(?m)^\|([^|]*)\|", text)
    return set(re.findall(r"`([^`]+)`", " ".join(first_cells)))


def test_the_reference_has_every_option_variable_and_command():
    assert listed_in("Options") == set(interface.options())
    assert {name for name in listed_in("Variables") if name.startswith("KILNJIT_")} == set(interface.variables())
    commands = {path.split()[1] for path in interface.commands() if " " in path}
    assert {usage.split()[0] for usage in listed_in("Commands")} == commands


def test_the_source_names_every_variable_of_other_tools_that_the_reference_lists():
    source = "".join(path.read_text() for path in ROOT.glob("src/kilnjit/**/*.py"))
    assert [name for name in listed_in("Variables") if f'"{name}"' not in source] == []
