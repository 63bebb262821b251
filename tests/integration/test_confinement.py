"""What an approved plan still cannot do. Every target here is a file or a loopback socket that the test made."""

import os
import socket
import subprocess
import sys
import sysconfig
import venv
from contextlib import closing
from pathlib import Path

import pytest

from fedmq import DataError, Experiment, PlanError, PolicyError, doctor
from fedmq.node.sandbox import confinement
from fedmq.node.sandbox.forking import ForkServer
from fedmq.node.site import Site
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


AS_FOR_A_GPU = """
import socket, sys, threading
from pathlib import Path
from fedmq.node.sandbox import confinement

folder, gpu = Path(sys.argv[1]), sys.argv[2] == "gpu"
confinement.confine([], folder / "scratch", gpu=gpu)

def listen():
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind("")
    listener.listen()
    listener.setblocking(False)
    return listener

def accept():
    try:
        listen().accept()
    except BlockingIOError:
        pass

attempts = {
    "name a thread": lambda: Path(f"/proc/self/task/{threading.get_native_id()}/comm").write_text("cuda"),
    "listen": listen,
    "accept": accept,
    "connect": lambda: socket.socket(socket.AF_UNIX).connect(str(folder / "socket")),
    "send": lambda: socket.socket(socket.AF_UNIX).sendto(b"x", str(folder / "socket")),
    "datagram": lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM),
    "network": socket.socket,
}

def attempt_all():
    for name, attempt in attempts.items():
        try:
            attempt()
        except OSError:
            continue
        print(name)

threading.Thread(target=attempt_all).start()
"""


@pytest.mark.parametrize(("device", "allowed"), [("cpu", []), ("gpu", ["name a thread", "listen"])])
def test_a_gpus_worker_gets_what_its_driver_needs_and_reaches_nobody(tmp_path, device, allowed):
    with socket.create_server(str(tmp_path / "socket"), family=socket.AF_UNIX):
        command = [sys.executable, "-c", AS_FOR_A_GPU, tmp_path, device]
        assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines() == allowed


def test_doctor_tries_the_policys_gpu(lab):
    lab.set_rules("lyon", device='"cuda:7"')
    with closing(Site(lab.homes["lyon"])) as site:
        findings = {finding.check: finding for finding in doctor._node(site)}
    assert (findings["sandbox"].status, findings["gpu"].status) == ("ok", "failed")
    assert "could not train on cuda:7" in findings["gpu"].detail


IMPORTING = """
import sys
from pathlib import Path
from fedmq.node.sandbox import confinement

confinement.confine([], Path("/nonexistent"), gpu=False)
import by_hook, by_path.inner, mimetypes, openpyxl
mimetypes.init()
for name in ("by_path", "by_hook"):
    try:
        print(Path(sys.argv[1], name, "patients.csv").read_text())
    except PermissionError:
        pass
"""
HOOK = """
import importlib.machinery, sys

class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "by_hook" else None

import importlib.util
sys.meta_path.append(Finder)
"""


def test_libraries_load_through_pth_files_and_editable_installs_without_the_data_beside_them(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    contents = {
        packages / "all.pth": f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n",
        packages / "projects.pth": f"{tmp_path / 'by_path'}\nimport hook\n",
        packages / "hook.py": HOOK.format(str(tmp_path / "by_hook/by_hook/__init__.py")),
        packages / "by_hook-1.dist-info/top_level.txt": "by_hook\n",
        packages / "by_hook-1.dist-info/direct_url.json": '{"dir_info": {"editable": true}}',
        tmp_path / "by_path/by_path/inner.py": "",
    }
    for name in ("by_path", "by_hook"):
        contents |= {tmp_path / name / name / "__init__.py": "", tmp_path / name / "patients.csv": "rows"}
    for path, text in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    command = [tmp_path / "env/bin/python", "-P", "-c", IMPORTING, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


MANY_ASSETS = """
import resource, pandas as pd, fedmq
from pathlib import Path
from sklearn.linear_model import SGDRegressor

class Reading(fedmq.SklearnPlan):
    def model(self):
        return SGDRegressor()

    def data(self, source):
        assert sorted(int(path.read_text()) for path in self.assets["words"].iterdir()) == list(range(10_000))
        return source.arrays("y")

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
Path("words").mkdir()
for number in range(10_000):
    Path("words", f"{number}.txt").write_text(str(number))
with fedmq.simulate({"lyon": pd.DataFrame({"x": [0.5, 1.5] * 10, "y": range(20)})}) as federation:
    fedmq.Experiment(Reading(), federation.search(), assets={"words": "words"}).run(2)
"""


@pytest.mark.slow
def test_the_most_assets_need_few_open_files(tmp_path):
    (tmp_path / "study.py").write_text(MANY_ASSETS)
    done = subprocess.run([sys.executable, "study.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
