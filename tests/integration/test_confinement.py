"""What an approved plan still cannot do. Every target here is a file or a loopback socket that the test made."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from fedmq import DataError, Experiment, PlanError, PolicyError
from fedmq.node.worker import confinement
from support.plans import Logistic

pytestmark = pytest.mark.skipif(bool(confinement.unavailable()), reason=f"{confinement.unavailable()}")


class Tries(Logistic):
    what: str = "nothing"
    where: str = ""
    number: int = 0

    def data(self, source):
        path = Path(self.where)
        {
            "read": path.read_bytes,
            "list": lambda: list(path.iterdir()),
            "write": lambda: path.write_text("x"),
            "truncate": lambda: os.truncate(path, 0),
            "chmod": lambda: path.chmod(0o666),
            "delete": path.unlink,
            "link": lambda: Path("here").hardlink_to(path),
            "tcp": lambda: socket.create_connection(("127.0.0.1", self.number)),
            "udp": lambda: socket.socket(type=socket.SOCK_DGRAM),
            "unix": socket.socketpair,
            "signal": lambda: os.kill(self.number, 0),
            "environment": lambda: Path(f"/proc/{self.number}/environ").read_bytes(),
            "program": lambda: subprocess.run(["/bin/true"]),
            "own file": lambda: source.path.read_bytes(),
            "scratch": lambda: Path("note").write_text("x"),
        }[self.what]()
        return super().data(source)


@pytest.fixture
def lab(open_lab):
    return open_lab(nodes=("lyon", "nice"), approval=False)


def test_an_approved_plan_reaches_nothing_but_its_dataset_and_its_scratch_folder(lab):
    home, own, other = lab.homes["lyon"].path, lab.folder / "lyon.csv", lab.folder / "nice.csv"
    cohort, before = lab.cohort().only("lyon"), own.read_bytes()
    with socket.create_server(("127.0.0.1", 0)) as server:
        forbidden = [
            *(("read", path, 0) for path in (home / "keys/signing.pem", home / "node.sqlite", other)),
            ("read", next((home / "datasets").iterdir()), 0),
            ("list", home, 0),
            *((what, own, 0) for what in ("write", "truncate", "chmod", "delete")),
            ("write", lab.folder / "new", 0),
            ("link", other, 0),
            *((what, "", server.getsockname()[1]) for what in ("tcp", "udp", "unix", "program")),
            *((what, "", os.getpid()) for what in ("signal", "environment")),
        ]
        for what, where, number in forbidden:
            with pytest.raises(PlanError, match="raised (PermissionError|OSError)"):
                Experiment(Tries(what=what, where=str(where), number=number), cohort).run(1)
    assert own.read_bytes() == before
    for what in ("own file", "scratch"):
        Experiment(Tries(what=what), cohort).run(1)


def test_the_file_itself_is_out_of_reach_when_rows_are_held_out(lab):
    cohort = lab.cohort().only("lyon")
    with pytest.raises(DataError, match="source.path is not available"):
        Experiment(Tries(what="own file"), cohort, holdout=0.2).run(1)
    with pytest.raises(PlanError, match="PermissionError"):
        Experiment(Tries(what="read", where=str(lab.folder / "lyon.csv")), cohort, holdout=0.2).run(1)


def test_an_owner_can_opt_out(lab):
    lab.set_rules("lyon", confine=False)
    Experiment(Tries(what="write", where=str(lab.folder / "new")), lab.cohort().only("lyon")).run(1)
    assert (lab.folder / "new").read_text() == "x"


def test_a_host_that_cannot_confine_refuses_plans_but_runs_simulations(lab, cohort, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    confinement.unavailable.cache_clear()
    try:
        with pytest.raises(PolicyError, match="cannot confine plans.*confine = false"):
            Experiment(Logistic(), lab.cohort()).run(1)
        Experiment(Logistic(), cohort).run(1)
    finally:
        confinement.unavailable.cache_clear()
