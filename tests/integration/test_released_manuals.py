"""A program that follows a release's manual keeps working, and its plans need no new approval."""

import pytest

from support import manual, surface
from support.surface import ARCHIVES, archived


def programs():
    """Each once, and without those that today's manual has as they were, which test_docs.py runs."""
    found, today = {}, set(map(manual.program, manual.plain_pages()))
    for archive in ARCHIVES:
        for name, program in archived(archive)["programs"].items():
            found.setdefault(program["source"], pytest.param(program, id=f"{archive.name}-{name}"))
    return [param for source, param in found.items() if source not in today]


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_every_name_still_takes_the_arguments_that_it_took(archive):
    today = surface.names()
    for name, then in archived(archive)["names"].items():
        assert name in today
        for parameter, (position, required) in then.items():
            assert parameter in today[name], name
            assert position in (None, today[name][parameter][0]), (name, parameter)
            assert required or not today[name][parameter][1], (name, parameter)
        assert not [new for new, (_, required) in today[name].items() if required and new not in then], name


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_every_command_still_takes_its_flags(archive):
    today = surface.flags()
    for command, flags in archived(archive)["flags"].items():
        assert set(flags) <= set(today[command]), command


@pytest.mark.slow
@pytest.mark.parametrize("program", programs())
def test_its_programs_run_and_their_plans_keep_their_hashes(program, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    assert surface.run(program["source"], tmp_path)[1] == program["hashes"]
