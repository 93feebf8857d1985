"""The files in version-1 were written by the first release. They must open as they are."""

import json
import os
import zipfile

import kilnjit as kj
from kilnjit._model.formats import capture, json_data, report
from kilnjit._model.formats.bundle import entry_from_json
from kilnjit._model.formats.capture import NoteKind
from tests.helpers import ROOT

STORED = ROOT / "tests/formats/version-1"


def test_a_record_and_a_bundle_still_open(cache, monkeypatch):
    kernel = kj.inline("template <int N> __global__ void k(int* x) { *x = N; }", "cuda", arch=80).kernel("k")
    monkeypatch.setenv("KILNJIT_COMPILE", "forbid")
    monkeypatch.setenv("KILNJIT_BUNDLE", str(STORED / "kernels.kjb"))
    if os.uname().machine == "x86_64":
        assert str(kernel[1].compile().signature) == "k<1>(int* x)"
    monkeypatch.delenv("KILNJIT_BUNDLE")
    assert kj.prebuild(STORED / "run.jsonl").choices == 1
    assert kernel.with_options(timeout=9)[1].compile().cached


def test_a_migrated_bundle_entry_has_the_report_that_a_new_one_has(cache, tmp_path):
    def report_in(path):
        with zipfile.ZipFile(path) as archive:
            version = json.loads(archive.read("bundle.json"))["format"]
            (name,) = [name for name in archive.namelist() if name.startswith("entries/")]
            return version, entry_from_json(json.loads(archive.read(name)), version).report

    kj.prebuild(STORED / "run.jsonl", bundle=tmp_path / "new.kjb")
    old_version, old = report_in(STORED / "kernels.kjb")
    new_version, new = report_in(tmp_path / "new.kjb")
    assert (old_version, new_version) == (1, 2)
    old_entries = report.from_json(old).entries
    new_entries = report.from_json(new).entries
    assert [entry._replace(tag="") for entry in old_entries] == [
        entry._replace(tag="", declared=None) for entry in new_entries
    ]
    assert old["variables"] == new["variables"]
    assert old["kernels"].keys() == new["kernels"].keys()


def test_a_capture_still_replays():
    """Its binary was left out, so it is built again from its own source."""
    folder = STORED / "capture"
    found = kj.replay(folder, source=folder / "sources/inline.cpp")
    assert found and found.compared


def test_the_notes_of_a_capture_get_their_kinds():
    notes = {
        "p is a raw address, which was not followed.": NoteKind.INCOMPARABLE,
        "its result is a struct, which is not compared.": NoteKind.INCOMPARABLE,
        "s is a struct. If it holds addresses, they were not followed.": NoteKind.UNFOLLOWED,
        "its library's variables start afresh in a replay: count.": NoteKind.FRESH_STATE,
    }
    data = json.loads((STORED / "capture/manifest.json").read_text())
    assert capture.from_json({**data, "notes": list(notes)}).note_kinds == tuple(notes.values())


def test_a_capture_is_written_with_every_field_that_it_had():
    data = json.loads((STORED / "capture/manifest.json").read_text())
    del data["format"]
    written = json_data.of(capture.from_json(data))
    for argument in written["arguments"]:
        assert (argument.pop("fields"), argument.pop("place")) == ([], 0)
    assert written["recipe"].pop("modes") == []
    assert {name: written[name] for name in data} == data
