"""The broker that fedmq starts by itself."""

import os
import subprocess
import sys

import psutil
import pytest

from fedmq import BrokerError
from fedmq.broker import install
from support import until

PARENT = """
import time, fedmq, pandas
class Busy(fedmq.SklearnPlan):
    def model(self):
        from sklearn.linear_model import SGDRegressor
        return SGDRegressor()
    def data(self, source):
        print("working", flush=True)
        time.sleep(600)
federation = fedmq.simulate({"lyon": pandas.DataFrame({"x": range(20)})}, broker="rabbitmq")
fedmq.Experiment(Busy(), federation.search(), "run").run(1)
"""


@pytest.mark.rabbitmq
def test_it_listens_on_loopback_only_and_nothing_outlives_a_killed_parent(tmp_path):
    (tmp_path / "parent.py").write_text(PARENT)
    (scratch := tmp_path / "with space").mkdir()
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(
        [sys.executable, "parent.py"], cwd=tmp_path, env=environment, stdout=subprocess.PIPE
    ) as parent:
        try:
            assert parent.stdout.readline() == b"[lyon] working\n"
            family = psutil.Process(parent.pid).children(recursive=True)
            assert {"beam.smp", "epmd"} <= {process.name() for process in family}
            listening = {c.laddr.ip for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
        finally:
            parent.kill()
    assert listening <= {"127.0.0.1", "::1"} and listening
    until(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in family))
    assert not list(scratch.glob("fedmq-*"))


def test_without_any_rabbitmq_it_says_how_to_get_one(tmp_path):
    environment = os.environ | {"FEDMQ_RABBITMQ": str(tmp_path / "none")}
    done = subprocess.run([sys.executable, "-m", "fedmq", "demo"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "apt install rabbitmq-server" in done.stderr and "--broker memory" in done.stderr


def test_a_cache_that_cannot_be_written_says_the_same(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEDMQ_CACHE", str(tmp_path / "file"))
    with pytest.raises(BrokerError, match="(?s)fetching it failed.*--broker memory"):
        install.cached()


def test_a_system_wrapper_is_passed_over_for_the_real_script(tmp_path, monkeypatch):
    for name in (
        "sbin/rabbitmq-server",
        "lib/rabbitmq/bin/rabbitmq-server",
        "lib/rabbitmq/bin/rabbitmq-env",
        "bin/erl",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "sbin"))
    monkeypatch.delenv("FEDMQ_RABBITMQ", raising=False)
    assert install.find_or_install() == install.Installation(tmp_path / "lib/rabbitmq/bin", tmp_path / "bin")
