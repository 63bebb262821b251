"""What an approved plan still cannot do. Every target here is a file or a loopback socket that the test made."""

import os
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from fedmq import DataError, Experiment, PlanError, PolicyError
from fedmq.node.sandbox import confinement
from fedmq.node.sandbox.forking import ForkServer
from support import until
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


def test_only_variables_that_are_known_by_name_reach_a_worker(monkeypatch):
    secrets = ["PATHOLOGY_DB_PASSWORD", "NVIDIA_API_KEY", "PYTHON_KEYRING_TOKEN", "LANGFUSE_SECRET", "MKL_LICENSE"]
    for name in [*secrets, "CUDA_VISIBLE_DEVICES"]:
        monkeypatch.setenv(name, "")
    with closing(ForkServer()) as forks:
        forks.preload([])
        environment = until(Path(f"/proc/{forks._process.pid}/environ").read_text)
    names = {entry.partition("=")[0] for entry in environment.split("\0")}
    assert "CUDA_VISIBLE_DEVICES" in names
    assert names.isdisjoint(secrets)


ATTEMPTS = """
import ctypes, fcntl, os, signal, struct, sys
from pathlib import Path
from fedmq.node.sandbox import confinement

abi, folder, bystander = int(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
pipe, _ = os.pipe()
libc = ctypes.CDLL(None, use_errno=True)
confinement.confine([folder / "readable"], folder / "scratch", gpu=False, abi=abi)

def openat2(path, flags):
    if libc.syscall(437, -100, bytes(path), struct.pack("QQQ", flags, 0, 0), 24) < 0:
        raise OSError

attempts = {
    "owner": lambda: fcntl.fcntl(pipe, fcntl.F_SETOWN, bystander),
    "extended owner": lambda: fcntl.fcntl(pipe, 15, struct.pack("ii", 1, bystander)),
    "signal": lambda: fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL),
    "async": lambda: fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC),
    "async by ioctl": lambda: fcntl.ioctl(pipe, 0x5452, struct.pack("i", 1)),
    "kill": lambda: os.kill(bystander, signal.SIGKILL),
    "read": (folder / "secret").read_bytes,
    "rename": lambda: (folder / "secret").rename(folder / "scratch" / "secret"),
}
for name in ("secret", "readable"):
    for mode in range(4):
        attempts[f"{name} {mode}"] = lambda name=name, mode=mode: os.open(folder / name, mode | os.O_TRUNC)
    attempts[f"{name} openat2"] = lambda name=name: openat2(folder / name, os.O_TRUNC)
    attempts[f"{name} truncate"] = lambda name=name: os.truncate(folder / name, 0)
for name, attempt in attempts.items():
    try:
        attempt()
    except OSError:
        continue
    print(name)
os.set_blocking(pipe, False)
for _ in range(2):
    (folder / "scratch" / "note").write_text((folder / "readable").read_text())
"""


@pytest.mark.parametrize("abi", range(1, 8))
def test_under_every_landlock_no_file_can_be_emptied_and_no_process_signalled(abi, tmp_path):
    if abi > confinement.landlock_abi():
        pytest.skip("this kernel is older")
    (tmp_path / "scratch").mkdir()
    for name in ("secret", "readable"):
        (tmp_path / name).write_text("rows")
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        command = [sys.executable, "-c", ATTEMPTS, str(abi), tmp_path, str(bystander.pid)]
        succeeded = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        bystander.communicate(b"\n")
    assert succeeded == ""
    assert bystander.returncode == 0
    assert [(tmp_path / name).read_text() for name in ("secret", "readable", "scratch/note")] == ["rows"] * 3
