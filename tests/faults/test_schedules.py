"""The real researcher and nodes over an in-memory link that drops, repeats, reorders and restarts, from a seed."""

import os
import queue
import random
import threading
from collections import Counter
from contextlib import closing, suppress

import pytest

import fedmq
from support import bits, study
from support.lab import Lab
from support.trial import in_background

NODES, ROUNDS = ("lyon", "nice"), 3
BALLASTS = (10, 10, 10, 300_000)  # most payloads ride in their letters, and some come in chunks

SEEDS = int(os.environ.get("FEDMQ_TEST_SEEDS", 70))


class Weather:
    """What befalls each post. After a while it clears, so that every schedule ends."""

    def __init__(self, seed, length):
        self._rng, self._length, self._lock = random.Random(seed), length, threading.Lock()
        self._odds = [4, *(self._rng.choice([0, 0.3, 1.5]) for _ in range(3))]
        self._restarts = {
            self._rng.randrange(1, 25 * length): self._rng.choice([*NODES, "ann", "broker"]) for _ in range(3)
        }
        self._count, self._held, self._past, self.due = 0, [], [], queue.Queue()

    def __call__(self, sender, post):
        with self._lock:
            self._count += 1
            if victim := self._restarts.get(self._count):
                self.due.put(victim)
            self._past.append(post)
            fate = (
                self._rng.choices(["pass", "drop", "repeat", "hold"], self._odds)[0]
                if self._count < 60 * self._length
                else "pass"
            )
            if fate == "hold":
                self._held.append(post)
                return []
            late = [self._held.pop() for _ in range(self._rng.randint(0, len(self._held)))]
            return {"pass": [post], "drop": [], "repeat": [post, self._rng.choice(self._past)]}[fate] + late


def run_through(lab, cohort, weather, directory, ballast, options):
    """Run the study to its end, starting whatever the weather says anew."""
    while True:
        with lab.federation() as federation:
            experiment = study.experiment(fedmq.Cohort(federation, cohort), directory, options, ballast=ballast)
            running = in_background(experiment.run, ROUNDS, progress=False)
            running.add_done_callback(lambda done: done.exception() or weather.due.put("done"))
            while (victim := next_victim(weather, running)) not in ("ann", "done"):
                lab.wipe_broker() if victim == "broker" else (lab.stop(victim), lab.start(victim))
            if victim == "done":
                return experiment
        with suppress(fedmq.ConfigError):  # The federation was closed under it.
            running.result(60)


def next_victim(weather, running):
    for _ in range(600):
        with suppress(queue.Empty):
            return weather.due.get(timeout=0.1)
        if running.done():
            running.result()
    raise AssertionError("the run is stuck")


@pytest.fixture(scope="module")
def lab(tmp_path_factory, forks):
    rules = {"approval": False, "threads": 1, "min_secure_nodes": 2, "reminder_seconds": 0.03}
    with closing(Lab(tmp_path_factory.mktemp("lab"), forks, NODES, ["ann"], **rules)) as opened:
        yield opened


def schedule(lab, seed, directory, options=(), length=1):
    lab.meddle = lambda sender, post: [post]
    with lab.federation() as federation:
        cohort = list(federation.search("data", nodes=NODES))
    lab.meddle = weather = Weather(seed, length)
    experiment = run_through(lab, cohort, weather, directory, BALLASTS[seed % len(BALLASTS)], options)
    assert [report.round for report in experiment.rounds(ROUNDS)] == [1, 2, 3]
    run, releases = experiment._run.id, {}
    for node in NODES:
        events = lab.listing(node, "audit", "show", "--last", 200)
        own = [event for event in events if event["event"] == "release" and event["run"] == run]
        releases[node] = Counter(event["round"] for event in own if event["command"] == "train")
        assert set(releases[node].values()) <= {1}, "a result was released twice"
        assert len(list((lab.homes[node].path / "runs" / f"ann.1.{run}").glob("state/[0-9]*"))) <= 2
    return experiment, releases


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, SEEDS))])
def test_any_schedule_ends_with_the_bits_of_a_calm_run(lab, undisturbed, tmp_path, seed):
    experiment, releases = schedule(lab, seed, tmp_path)
    assert bits(experiment.model()) == undisturbed(NODES, ROUNDS, BALLASTS[seed % len(BALLASTS)])
    assert all(sorted(rounds) == [1, 2, 3] for rounds in releases.values())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(500, 530))
def test_a_secure_run_does_too(lab, undisturbed, tmp_path, seed):
    experiment, _ = schedule(lab, seed, tmp_path, {"secure": True}, length=4)
    assert bits(experiment.model()) == undisturbed(NODES, ROUNDS, BALLASTS[seed % len(BALLASTS)], secure=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1030))
def test_a_buffered_run_counts_each_released_update_at_most_once(lab, tmp_path, seed):
    experiment, releases = schedule(lab, seed, tmp_path, {"schedule": fedmq.Buffered(1)})
    counted = Counter(pair for record in experiment._run.directory.records for pair in record.asked.items())
    assert list(counted.values()) == [1] * ROUNDS
    assert all(releases[node][round] == 1 for node, round in counted)
