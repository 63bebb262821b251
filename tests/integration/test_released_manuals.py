"""A program that follows a release's manual keeps working, and its plans need no new approval."""

import json
import lzma

import pytest

from support import ROOT, surface

ARCHIVES = sorted((ROOT / "tests/fixtures/manual").glob("*.json.xz"))


def manual(archive):
    return json.loads(lzma.decompress(archive.read_bytes()))


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_every_name_still_takes_the_arguments_that_it_took(archive):
    today = surface.names()
    for name, then in manual(archive)["names"].items():
        assert name in today
        for parameter, (position, required) in then.items():
            assert parameter in today[name], name
            assert position in (None, today[name][parameter][0]), (name, parameter)
            assert required or not today[name][parameter][1], (name, parameter)
        assert not [new for new, (_, required) in today[name].items() if required and new not in then], name


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_every_command_still_takes_its_flags(archive):
    today = surface.flags()
    for command, flags in manual(archive)["flags"].items():
        assert set(flags) <= set(today[command]), command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("archive", "name"),
    [(archive, name) for archive in ARCHIVES for name in manual(archive)["programs"]],
    ids=lambda value: getattr(value, "name", value),
)
def test_its_programs_run_and_their_plans_keep_their_hashes(archive, name, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    program = manual(archive)["programs"][name]
    assert surface.hashes_after(program["source"], tmp_path) == program["hashes"]
