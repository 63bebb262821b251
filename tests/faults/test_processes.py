"""Every process is killed, at every stage of a round. A proxy before the broker times the blow."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import pandas as pd
import psutil
import pytest
import statsmodels.api as sm

import fedmq
from fedmq.broker.server import Server, free_ports
from support import bits, hospitals, until
from support.commands import Service, cli
from support.lab import Lab
from support.plans import Net
from support.proxy import Proxy
from support.trial import descendants, in_background, kill, workers
from support.world import World

pytestmark = [pytest.mark.rabbitmq, pytest.mark.slow]

BALLAST = 1_500_000
PAYLOAD = 2 * 4 * BALLAST  # weights and Scaffold's variate
# Bytes into a round at which each transfer is half done: one request and two replies go up, two and two come down.
MIDWAY = {
    "the request leaves": ("up", PAYLOAD // 2),
    "the request arrives": ("down", PAYLOAD),
    "the replies leave": ("up", PAYLOAD * 3 // 2),
    "the replies arrive": ("down", PAYLOAD * 7 // 2),
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with ExitStack() as stack:
        told, real = free_ports(2)
        made = World(
            tmp_path_factory.mktemp("world"), stack, [told], real, approval=False, threads=1, min_secure_nodes=2
        )
        made.proxy = stack.enter_context(closing(Proxy(told, real)))
        # Both far shorter than a round of the slow test.
        (made.fed / "broker/conf.d/short.conf").write_text("heartbeat = 3\nconsumer_timeout = 4000\n")
        (made.fed / "broker/advanced.config").write_text("[{rabbit, [{channel_tick_interval, 1000}]}].\n")
        yield made.start()


def kill_broker(world):
    kill(descendants(world.broker, "beam.smp")[0].pid)
    assert world.broker.process.wait(60) == 1


def strike(world, stage, blow):
    world.proxy.after(*MIDWAY[stage], lambda wire: blow())


@pytest.mark.secure_too
def test_a_node_is_killed_at_each_stage_of_a_round(world, trial, federation):
    stages, node = list(MIDWAY)[1:], world.nodes["lyon"]
    run = trial(rounds=5, ballast=BALLAST, slow_round=5, pause=3.0)
    run.open(federation).run(1, progress=False)
    for round, stage in enumerate(stages, 2):
        strike(world, stage, node.process.kill)
        running = in_background(run.experiment.run, round, progress=False)
        node.process.wait(120)
        node.start()
        running.result(120)
    running = run.go_on()
    run.await_training("lyon", 5)
    orphans = descendants(node, "forking")
    node.stop(signal.SIGKILL)
    until(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in orphans))
    node.start()
    running.result(120)
    run.check(redone=3)
    assert run.trainings("nice").total() == 5


def test_workers_and_their_fork_server_are_killed_idle_and_at_work(world, trial, federation):
    run, node = trial(slow_round=3, pause=3.0), world.nodes["lyon"]
    run.open(federation).run(1, progress=False)
    for worker in workers(node):
        kill(worker.pid)
    run.experiment.run(2, progress=False)
    running = run.go_on()
    run.await_training("lyon", 3)
    for worker in workers(node):
        kill(worker.pid)
    until(lambda: run.trainings("lyon")[3] == 2)
    kill(descendants(node, "forking")[0].pid)
    running.result(120)
    run.check(redone=2)


@pytest.mark.secure_too
def test_the_researcher_is_killed_at_each_stage_and_its_script_run_again(world, trial):
    run = trial(rounds=5, ballast=BALLAST, slow_round=4, pause=3.0)
    script = run.script()
    for stage in ("the request leaves", "the replies arrive"):
        strike(world, stage, lambda: script.process.kill())
        assert script.start(wait=False).process.wait(120) == -signal.SIGKILL
    script.start()
    run.await_training("lyon", 4)
    with fedmq.connect(world.folder / "ann") as other, pytest.raises(fedmq.ConfigError, match="Another process"):
        fedmq.Experiment.resume(run.directory, other)
    assert script.stop(signal.SIGINT) != 0
    assert script.start().process.wait(120) == 0
    run.check(script.output.split()[-1])


def test_replies_wait_for_a_researcher_who_is_away(world, trial, secure):
    if secure:
        pytest.skip("a secure round has later steps, for which the nodes must be there")
    run = trial(rounds=2, slow_round=2, pause=2.0)
    script = run.script().start()
    for name in world.nodes:
        run.await_training(name, 2)
    script.stop(signal.SIGKILL)
    control = Server(world.fed / "broker").control
    columns = ("list_queues", "-p", "fedmq", "name", "message_bytes")
    mailbox = f"in.ann.run-{run.id}.bulk"
    until(lambda: int(re.search(rf"{mailbox}\s+(\d+)", control(*columns))[1]) > 2 * 2 * 4 * 400_000)
    for node in world.nodes.values():
        node.stop()
    try:
        with fedmq.connect(world.folder / "ann") as federation:
            resumed = fedmq.Experiment.resume(run.directory, federation)
            resumed.run(2, progress=False)
            run.check(bits(resumed.model()))
    finally:
        for node in world.nodes.values():
            node.start()


def test_the_broker_is_killed_in_a_transfer_and_then_comes_back_empty(world, trial, federation):
    run = trial(ballast=BALLAST)
    run.open(federation).run(1, progress=False)
    for round, stage, wiped in ((2, "the replies leave", False), (3, "the request arrives", True)):
        strike(world, stage, lambda: kill_broker(world))
        running = in_background(run.experiment.run, round, progress=False)
        assert world.proxy.sprung.wait(120)
        if wiped:
            shutil.rmtree(world.fed / "broker" / "data")
        world.broker.start()
        running.result(180)
    run.check()


def test_nodes_stop_and_start_while_the_broker_is_down_and_one_misses_the_sending(world, trial, federation):
    run = trial()
    run.open(federation).run(1, progress=False)
    world.broker.stop()
    for node in world.nodes.values():
        node.says("Trying again")
        assert node.stop() == 0 and "has stopped" in node.output.splitlines()[-1]
    world.nodes["nice"].start(wait=False).says("Trying again")
    running = run.go_on()
    world.broker.start()
    until(lambda: run.releases("nice")[2])
    assert not running.done()
    world.nodes["lyon"].start()
    running.result(120)
    run.check()


def test_sigterm_stops_a_node_in_the_middle_of_a_long_job(world, trial, federation):
    run, node = trial(slow_round=1, pause=3600.0), world.nodes["lyon"]
    run.open(federation)
    running = run.go_on()
    run.await_training("lyon", 1)
    assert node.stop() == 0
    cli("run", "cancel", run.directory)
    with pytest.raises(fedmq.RoundError, match="cancelled"):
        running.result(60)
    until(lambda: not world.listing("nice", "job", "list"))
    node.start()
    until(lambda: not world.listing("lyon", "job", "list"))
    assert run.trainings("lyon") == {1: 1} and not run.releases("lyon") and not run.releases("nice")


def test_training_outlasts_the_heartbeat_and_the_ack_timeout(world, trial, federation):
    run = trial(rounds=2, slow_round=2, pause=14.0)
    connections = {name: node.output.count("Connected") for name, node in world.nodes.items()}
    run.open(federation).run(2, progress=False)
    run.check()
    assert connections == {name: node.output.count("Connected") for name, node in world.nodes.items()}


@pytest.mark.parametrize("mishap", ["cut", "stall"])
def test_only_what_is_missing_travels_again_after_a_link_fails(world, trial, federation, mishap):
    ballast = 6_000_000
    payload, run, proxy = 8 * ballast, trial(ballast=ballast), world.proxy
    run.open(federation).run(1, progress=False)
    for round, direction, whole, done in ((2, "up", 3, 0.9), (3, "down", 4, 1.7)):
        before = proxy.bytes[direction]
        proxy.after(direction, int(done * payload), lambda wire: getattr(wire, mishap)())
        run.experiment.run(round, progress=False)
        assert proxy.sprung.is_set()
        # What was under way goes again: at most the window of unconfirmed bytes. Starting over would be 40 MB more.
        assert whole * payload < proxy.bytes[direction] - before < whole * payload + (22 << 20)
    run.check()


@pytest.mark.parametrize(
    ("setting", "alarming", "normal"),
    [("set_vm_memory_high_watermark", "0.000001", "0.6"), ("set_disk_free_limit", "100000GB", "50MB")],
)
def test_an_alarm_holds_the_run_up_and_says_so(world, trial, federation, capfd, setting, alarming, normal):
    run, control, said = trial(ballast=BALLAST), Server(world.fed / "broker").control, []
    run.open(federation).run(1, progress=False)
    strike(world, "the request arrives", lambda: control(setting, alarming))
    running = run.go_on()
    try:
        until(lambda: said.append(capfd.readouterr().err) or "takes no messages" in "".join(said))
        time.sleep(10)  # longer than it takes to give up a link that has stalled
        assert not running.done()
    finally:
        control(setting, normal)
    running.result(120)
    run.check()


@pytest.fixture
def small_disk():
    """Moves a folder onto a small file system of its own. Returns a function that undoes that."""
    with ExitStack() as stack:

        def mount(folder):
            folder.mkdir(exist_ok=True)
            kept = shutil.copytree(folder, folder.with_suffix(".kept"), ignore=shutil.ignore_patterns("bell"))
            if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "fedmq", folder]).returncode:
                pytest.skip("mounting a small file system needs root")
            stack.callback(subprocess.run, ["umount", "--lazy", folder])
            shutil.copytree(kept, folder, dirs_exist_ok=True)
            return stack.close

        yield mount


def fill(folder, leave=0):
    room = os.statvfs(folder)
    with (folder / "filler").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, room.f_bavail * room.f_frsize - leave)
    return folder / "filler"


def test_the_researchers_disk_fills(trial, federation, small_disk, tmp_path):
    small_disk(tmp_path / "disk")
    run = trial(tmp_path / "disk" / "run", rounds=4)
    run.open(federation).run(1, progress=False)
    for round, leave in ((2, 0), (3, 4 << 20), (4, 9 << 20)):  # as it asks, as replies arrive, as it aggregates
        filler = fill(tmp_path / "disk", leave)
        with pytest.raises(fedmq.RoundError, match="No space left.*make room"):
            run.experiment.run(round, progress=False)
        filler.unlink()
        run.experiment.run(round, progress=False)
    run.check()


def test_a_nodes_disk_fills(world, trial, federation, small_disk, capfd):
    node, home = world.nodes["lyon"], world.folder / "lyon"
    node.stop()
    shutil.rmtree(home / "runs", ignore_errors=True)
    unmount = small_disk(home)
    node.start()
    try:
        run = trial(slow_round=3, pause=2.0)
        run.open(federation).run(1, progress=False)
        for round in (2, 3):  # before the request arrives, and before the worker writes its reply
            filler, said = round == 2 and fill(home), []
            running = in_background(run.experiment.run, round, progress=False)
            filler = filler or run.await_training("lyon", 3) or fill(home)
            until(lambda said=said: said.append(capfd.readouterr().err) or "lyon: blocked" in "".join(said))
            assert "No space left" in "".join(said) or "disk is full" in "".join(said)
            pytest.raises(fedmq.ConfigError, world.owner, "lyon", "status").match("cannot write to its disk")
            filler.unlink()
            running.result(120)
            assert "is connected" in world.owner("lyon", "status")
        run.check(redone=20)
    finally:
        node.stop()
        unmount()
        node.start()


def test_an_owner_can_act_on_a_full_disk_while_the_node_is_stopped(tmp_path, forks, small_disk):
    small_disk(tmp_path / "disk")
    with closing(Lab(tmp_path / "disk", forks, approval=False)) as lab:
        fedmq.Experiment(Net(), lab.cohort()).run(1)
        until((lab.homes["lyon"].path / "reserve").exists)
    fill(tmp_path / "disk")
    [run] = lab.listing("lyon", "run", "list")
    lab.owner("lyon", "pause")
    lab.owner("lyon", "run", "remove", run["id"], "--yes")
    assert lab.listing("lyon", "run", "list") == [] and lab.events("lyon", "run removed")


def test_a_plan_that_always_crashes_its_worker_is_reported(world, trial, federation):
    class Crashing(Net):
        def loss(self, model, batch):
            print("about to crash")
            os.abort()

    cohort = federation.search("heart", nodes=["lyon"])
    with pytest.raises(fedmq.PlanError, match="^lyon: The plan was tried 3 times.*crashed"):
        fedmq.Experiment(Crashing(), cohort).run(1)
    assert world.nodes["lyon"].output.count("about to crash") == 3
    fedmq.Experiment(Net(), cohort).run(1)


@pytest.mark.parametrize("victim", ["node", "worker", "broker", "researcher"])
def test_a_kill_during_a_secure_statistic_still_ends_with_the_right_total(world, tmp_path, victim):
    program = (
        "import fedmq, sys\n"
        "cohort = fedmq.connect(sys.argv[1]).search('heart', nodes=['lyon', 'nice'])\n"
        "print('started', flush=True)\n"
        "fits = {cohort.glm('y', ['a', 'b'], secure=True).params['a'] for _ in range(15)}\n"
        "print(len(fits), *fits)"
    )
    script, node = (
        Service(tmp_path / "log", "started", sys.executable, "-c", program, world.folder / "ann"),
        world.nodes["lyon"],
    )
    answered = node.output.count("statistic glm")
    script.start()
    until(lambda: node.output.count("statistic glm") > answered)
    if victim == "node":
        node.stop(signal.SIGKILL), node.start()
    elif victim == "worker":
        for worker in workers(node):
            kill(worker.pid)
    elif victim == "broker":
        kill_broker(world), world.broker.start()
    else:
        script.stop(signal.SIGKILL), script.start()
    assert script.process.wait(180) == 0
    pooled = pd.concat([hospitals()[name] for name in world.nodes])
    oracle = sm.Logit(pooled.y, sm.add_constant(pooled[["a", "b"]])).fit(disp=0)
    different, coefficient = script.output.split()[-2:]
    assert (different, float(coefficient)) == ("1", pytest.approx(oracle.params["a"], rel=1e-8))


def test_an_approved_value_is_fetched_after_its_node_was_killed(world, federation):
    node, column = world.nodes["lyon"], federation["lyon"].dataset("heart")["a"]
    before, during, undecided = (value.request("a test") for value in (column.max(), column.min(), column.sum()))
    world.owner("lyon", "release", "approve", before)
    node.process.kill()
    node.process.wait(120)
    world.owner("lyon", "release", "approve", during)
    pytest.raises(fedmq.RoundError, before.get, timeout=0.5)
    waiting = in_background(during.get, timeout=120)
    node.start()
    values = hospitals()["lyon"]["a"].astype("float32")
    assert (waiting.result(120), before.get()) == (values.min(), values.max())
    pytest.raises(fedmq.ConfigError, world.owner, "lyon", "release", "approve", undecided).match("Its object is gone")
    assert not list((world.folder / "lyon" / "releases").iterdir())
