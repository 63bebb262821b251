"""The tutorial and the walk-through of a federation run as they are written, their shell commands included."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from fedmq.broker.server import free_ports
from support import ROOT, manual, until
from support.commands import Service, cli

pytestmark = [pytest.mark.slow, pytest.mark.rabbitmq]

SITES = ("graz", "leeds", "lyon")
READY = {"broker": "listening", "node": "Connected", "study.py": "approval pending"}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("MPLBACKEND", "Agg")


def on_a_free_port(text):
    return text.replace("5671", str(free_ports(1)[0]))


def shell(script, folder):
    done = subprocess.run(["bash", "-ec", script], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def follow(block, folder, stack, workplace=None):
    """Run a block in `folder`, then start in `workplace` what keeps running. Returns its output, and those services."""
    lines = block.splitlines()
    printed = shell("\n".join(line for line in lines if "# keeps running" not in line), folder)
    services = []
    lasting = [shlex.split(line, comments=True) for line in lines if "# keeps running" in line]
    for command in lasting:
        log = (workplace or folder) / f"{command[-1]}.log"
        services.append(Service(log, READY[command[1]], *command, cwd=workplace or folder).start(wait=False))
        stack.callback(services[-1].stop)
    for service, command in zip(services, lasting, strict=True):
        service.says(READY[command[1]])
    return printed, services


def test_the_tutorial_prints_what_it_shows_in_a_simulation_and_on_a_real_federation(tmp_path):
    simulated, _, real = on_a_free_port(manual.TUTORIAL.read_text()).partition("## The same on a real federation")
    exports, *study = manual.blocks(simulated, "python")
    (tmp_path / "exports.py").write_text(exports)
    (tmp_path / "study.py").write_text("\n".join(study))
    printed = shell("\n".join(["python exports.py", "python study.py", *manual.blocks(simulated, "sh")]), tmp_path)
    assert manual.not_printed(simulated, printed) == []
    for file in re.findall(r"`([\w/]+\.(?:html|xlsx|png|md))`", simulated):
        assert (tmp_path / file).stat().st_size

    folder = tmp_path / "real"
    administrator, stewards, researcher, on_the_study, on_the_plan, afterwards = manual.blocks(real, "sh")
    with ExitStack() as stack:
        follow(administrator, tmp_path, stack, workplace=folder)
        follow(stewards, folder, stack)
        _, [script] = follow(researcher, folder, stack)
        for kind, decision in (("study", on_the_study), ("plan", on_the_plan)):
            for home in (folder / site for site in SITES):
                until(lambda kind=kind, home=home: "pending" in cli("node", kind, "list", "--home", home))
            printed += shell(decision, folder)
        assert script.process.wait(120) == 0, script.output
        assert "Aspirin after stroke" in shell(afterwards, folder)
    assert manual.not_printed(real, printed) == []
    # Hidden identifiers get other pseudonyms at a real node, so the network holds other patients out.
    assert manual.not_printed(simulated.partition("## Train a neural network")[0], script.output) == []
    assert (folder / "dependence/MODEL_CARD.md").exists()


def test_members_join_as_the_walk_through_says(tmp_path):
    page = (ROOT / "docs/federation.md").read_text().partition("## Walk-through")[2].partition("\n## ")[0]
    with ExitStack() as stack:
        printed = [follow(block, tmp_path, stack)[0] for block in manual.blocks(on_a_free_port(page), "sh")]
    assert all(name in printed[-1] for name in ("lyon", "nice", "ann"))
