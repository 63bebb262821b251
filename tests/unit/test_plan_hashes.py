"""A plan has one hash, on every Python and in every release."""

import json
import os
import subprocess
import unicodedata
from hashlib import sha256

import platformdirs
import pytest

from fedmq.shared.plans.capture import writing
from support import ROOT, corpus, pythons

POSTPONED = "from __future__ import annotations\n"
WITHOUT_LIBRARIES = [name for name, plan in corpus.PLANS.items() if "needs" not in plan]


def pinned(name):
    return {key: corpus.PLANS[name][key] for key in ("hash", "gives")}


@pytest.mark.parametrize("name", corpus.PLANS)
def test_a_plan_keeps_its_hash(name):
    pytest.importorskip(corpus.PLANS[name].get("needs", "fedmq"))
    assert corpus.outcome(name) == pinned(name)


def test_every_character_is_written_as_python_3_11_writes_it():
    written = writing.literal("".join(map(chr, range(0x110000))))
    digest = sha256(written.encode()).hexdigest()
    assert digest == "69af9112f202c7c8db418a9a510b3071e79f28196e090c360132f4705ca68658", (
        f"Add the new characters of Unicode {unicodedata.unidata_version} to writing.py."
    )


@pytest.fixture(scope="module")
def on_the_newest_python(tmp_path_factory):
    python = pythons.install(platformdirs.user_cache_path("fedmq-tests") / "python-3.14", "python=3.14", "numpy")
    path = tmp_path_factory.mktemp("path")
    (path / "fedmq").symlink_to(ROOT / "fedmq")

    def outcomes(names, without=""):
        command = [python, "-B", "-P", corpus.__file__, without, *names]
        return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(path)}))

    return outcomes


@pytest.mark.slow
def test_the_newest_python_gives_the_same_hashes(on_the_newest_python):
    assert on_the_newest_python(WITHOUT_LIBRARIES) == {name: pinned(name) for name in WITHOUT_LIBRARIES}


@pytest.mark.slow
def test_annotations_that_only_the_newest_python_can_wait_for_are_postponed_for_older_nodes(on_the_newest_python):
    names = [name for name in WITHOUT_LIBRARIES if POSTPONED in corpus.PLANS[name]["modules"]["study"]]
    assert on_the_newest_python(names, without=POSTPONED) == {name: pinned(name) for name in names}
