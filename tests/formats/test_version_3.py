"""version-3 has the capture of an extension's call, whose arguments are a pickle. It must open."""

import pytest

import kilnjit as kj
from tests.helpers import ROOT


@pytest.mark.slow
def test_a_capture_of_an_extensions_call_still_replays():
    """Its binary was left out, so it is built again from its own source."""
    folder = ROOT / "tests/formats/version-3/capture"
    found = kj.replay(folder, source=folder / "sources/stored.main.cpp")
    assert found and found.compared, found
