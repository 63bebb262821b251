"""What operators and researchers get out of a node and a run: logs, metrics, notifications, trackers and exports."""

import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import ExitStack

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedmq
from fedmq import Experiment
from fedmq.broker.server import free_ports
from support import ROOT, bits, until
from support.commands import Service
from support.plans import Logistic, Net
from support.world import World


def fetch(url):
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.mark.rabbitmq
def test_a_node_reports_to_systemd_prometheus_its_log_and_its_owner(tmp_path):
    with ExitStack() as stack, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        world, [port] = World(tmp_path, stack, approval=False), free_ports(1)
        world.node("lyon")
        systemd.bind(f"\0fedmq-{port}")
        systemd.settimeout(60)
        command = [sys.executable, "-m", "fedmq", "node", "start", "--home", tmp_path / "lyon", "--log-format", "json"]
        environment = os.environ | {"NOTIFY_SOCKET": f"@fedmq-{port}", "WATCHDOG_USEC": "900000"}
        command += ["--notify", f"cat > {tmp_path / 'mail'}"]
        node = Service(tmp_path / "log", "serving", *command, "--metrics", f"127.0.0.1:{port}", env=environment)
        stack.enter_context(node)
        assert systemd.recv(999) == b"READY=1"
        until(lambda: systemd.recv(999).startswith(b"WATCHDOG=1\nSTATUS=Nothing listens"))
        systemd.close()
        code, words = fetch(f"http://127.0.0.1:{port}/health")
        assert code == 503 and "Nothing listens" in words
        pytest.raises(fedmq.ConfigError, world.owner, "lyon", "status")
        (world.fed / "broker/conf.d/server.conf").write_text(
            (ROOT / "deploy/rabbitmq/server.conf").read_text().replace("20GB", "50MB")
        )
        stack.enter_context(world.broker)
        until(lambda: fetch(f"http://127.0.0.1:{port}/health") == (200, "ok\n"))
        assert "is connected" in world.owner("lyon", "status")
        with fedmq.connect(tmp_path / "ann") as federation:
            Experiment(Logistic(), federation.search("heart", nodes=["lyon"])).run(2)
            federation.search("heart", nodes=["lyon"]).study(tmp_path / "study", title="Aspirin")
        until(lambda: (tmp_path / "mail").exists() and "ann asks to do the study" in (tmp_path / "mail").read_text())
        families = text_string_to_metric_families(fetch(f"http://127.0.0.1:{port}/metrics")[1])
        samples = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
        (tmp_path / "lyon" / "policy.toml").write_text("min_rows =")
        assert fetch(f"http://127.0.0.1:{port}/health")[0] == 503
        pytest.raises(fedmq.ConfigError, world.owner, "lyon", "status").match("policy.toml has an error")
    assert (samples["fedmq_connected",], samples["fedmq_events_total", "release"]) == (1, 3)
    assert samples["fedmq_bytes_total", "sent"] > 1000 and samples["fedmq_jobs", "running"] == 0
    lines = [json.loads(line) for line in node.output.splitlines()]
    assert {line["node"] for line in lines} == {"lyon"} and any(
        "train, round 2, for ann" in x["message"] for x in lines
    )


@pytest.mark.parametrize("unit", ["fedmq-node@.service", "fedmq-console@.service", "fedmq-broker.service"])
def test_the_units_pass_systemds_own_checks(tmp_path, unit):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    text = (ROOT / "deploy/systemd" / unit).read_text().replace("/opt/fedmq", sys.prefix)
    (path := tmp_path / unit.replace("@", "@lyon")).write_text(text)
    done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert done.returncode == 0 and "fedmq" not in done.stderr, done.stderr


@pytest.mark.filterwarnings("ignore::DeprecationWarning:mlflow")
def test_trackers_get_each_round_once_across_runs_of_a_script(cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    for rounds in (2, 4):
        experiment = Experiment(Logistic(), cohort, tmp_path / "run", holdout=0.3, validate="auc")
        experiment.run(rounds, log=[fedmq.TensorBoard(tmp_path / "board"), fedmq.MLflow("study")])
    events = EventAccumulator(str(tmp_path / "board"), {"tensors": 0}).Reload().Tensors("validation/auc")
    assert [event.tensor_proto.float_val[0] for event in events] == pytest.approx(experiment.history["auc"])
    client = MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("fedmq").experiment_id])
    assert [one.value for one in client.get_metric_history(run.info.run_id, "loss")] == list(experiment.history["loss"])
    assert [len(ax.lines) for ax in experiment.plot().axes] == [4, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:mlflow")
def test_a_tracker_that_is_down_stops_no_run_and_catches_up(cohort, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    (tmp_path / "blocked").write_text("a file in the place of its folder")
    [port], experiment = free_ports(1), Experiment(Logistic(), cohort)
    trackers = [fedmq.TensorBoard(tmp_path / "blocked"), fedmq.MLflow("study", tracking_uri=f"http://127.0.0.1:{port}")]
    with pytest.warns(UserWarning, match="lacks round 1") as warned:
        experiment.run(3, log=trackers)
    assert sum("lacks round" in str(one.message) for one in warned) == 2
    (tmp_path / "blocked").unlink()
    experiment.run(4, log=trackers[0])
    events = EventAccumulator(str(tmp_path / "blocked"), {"tensors": 0}).Reload().Tensors("loss")
    assert [event.step for event in events] == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:mlflow")
def test_no_metric_is_lost_or_merged_for_its_name(cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    names = ["f@1", "f%1", "f_1", "a/../b", "a//b", "a/", "x" * 300, "x" * 301, "round", "validation_round"]

    class Odd(Net):
        def metrics(self, model, batches):
            return {name: (number, 1) for number, name in enumerate(names)}

    experiment = Experiment(Odd(), cohort, holdout=0.3, validate=names)
    experiment.run(1, log=fedmq.MLflow("odd", tracking_uri=(uri := f"sqlite:///{tmp_path}/odd.db")))
    client = MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("fedmq").experiment_id])
    assert sorted(value for name, value in run.data.metrics.items() if name.startswith("validation")) == [*range(10)]
    assert experiment.history.iloc[0, 2:12].tolist() == [*range(10)]


def test_saved_models_load_without_fedmq(cohort, tmp_path):
    experiments = {"net.safetensors": Experiment(Net(), cohort), "linear.joblib": Experiment(Logistic(), cohort)}
    for name, experiment in experiments.items():
        experiment.run(1)
        experiment.save(tmp_path / name)
    code = """import sys, joblib, safetensors.numpy; sys.modules["fedmq"] = None
print(safetensors.numpy.load_file("net.safetensors")["0.bias"][0], joblib.load("linear.joblib").predict([[9, 0, 0]]))"""
    bias, label = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    trained = experiments["net.safetensors"].model()
    assert (torch.tensor(float(bias)), label) == (trained[0].bias[0], "[1]")
    assert bits(Experiment(Net(), cohort, weights=tmp_path / "net.safetensors").model()) == bits(trained)
