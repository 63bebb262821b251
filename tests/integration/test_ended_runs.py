"""What is left of runs: what the nodes are told, and what the broker and the researcher hold."""

import gc
import math

import psutil
import pytest
import torch

import fedmq
from fedmq import ConfigError, Experiment
from fedmq.broker import envelopes
from fedmq.broker.link import MAIN, Lane
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Content, Frame, Letter, Remove, Request, Settle
from support import table, until
from support.plans import Linear

pytestmark = pytest.mark.slow


@pytest.fixture
def lab(open_lab):
    return open_lab(nodes=("lyon", "nice"), researchers=("ann",), approval=False, reminder_seconds=0.2)


def told(lab, node, kind):
    """The requests of this kind that the researcher has published for the node."""
    found, membership = [], lab.homes[node].membership()
    for post in list(lab.links["ann"].posts):
        if node in post.to and isinstance(letter := codec.decode(Frame, post.body).body, Letter):
            message = envelopes.unwrap(codec.decode(Content, membership.open(letter, MAIN)[2]).message)
            if isinstance(message, Request) and isinstance(message.command, kind):
                found.append(message)
    return found


def test_a_run_is_settled_once_with_the_states_that_it_keeps_and_then_goes_on(lab, tmp_path):
    with lab.federation() as federation:
        experiment = Experiment(Linear(), federation.search("data"), tmp_path / "run", keep_every=2)
        for rounds in range(4):
            experiment.run(rounds)
    [settle] = told(lab, "nice", Settle)
    assert settle.command == Settle(experiment._run.id, 3)
    assert (settle.assignments["nice"].base, settle.assignments["nice"].keep) == (3, (2, 3))
    resumed = Experiment.resume(tmp_path / "run", lab.connect())
    resumed.run(4)
    until(lambda: told(lab, "nice", Settle))  # once it has been idle
    resumed.run(5)
    assert len(resumed.history) == 5


def test_a_run_whose_experiment_is_gone_is_settled_when_the_next_begins(lab):
    cohort = lab.cohort()
    Experiment(Linear(), cohort).run(1)
    gc.collect()
    (second := Experiment(Linear(), cohort, schedule=fedmq.Buffered(1))).run(1)
    assert len(told(lab, "lyon", Settle)) == 1
    cohort.client.close()
    [counted], [working] = second._run.directory.records[0].asked, second._run.directory.records[0].open
    assert [len(told(lab, node, Settle)) for node in (counted, working)] == [2, 1]


def test_a_removed_run_keeps_its_model_and_goes_on_only_in_a_fork(lab, tmp_path):
    experiment = Experiment(Linear(), lab.cohort(), tmp_path / "run")
    experiment.run(1)
    experiment.remove()
    until(lambda: told(lab, "nice", Remove))
    with pytest.raises(ConfigError, match=r"removed from its nodes.*experiment.fork\(directory\)"):
        experiment.run(2)
    with pytest.warns(match="starts afresh"):
        fork = experiment.fork(tmp_path / "fork")
    fork.run(2)
    fork.fork(tmp_path / "second")
    with pytest.raises(ConfigError, match="has been forked.*despite_forks=True"):
        fork.remove()
    fork.remove(despite_forks=True)
    until(lambda: len(told(lab, "nice", Remove)) == 2)


def test_a_removal_waits_at_the_broker_only_for_nodes_that_have_taken_part(lab, tmp_path):
    with lab.federation() as federation:
        cohort = federation.search("data")
        lab.stop("nice")
        Experiment(Linear(), cohort, tmp_path / "run", schedule=fedmq.Sync(quorum=1)).run(1)
    experiment = Experiment.resume(tmp_path / "run", lab.connect())
    experiment.remove()
    until(lambda: told(lab, "nice", Remove))
    assert [post.to for post in lab.links["ann"].posts if post.ttl is None] == [("lyon",)]


class Wide(Linear):
    width: int = 10

    def model(self):
        model = super().model()
        model.register_buffer("ballast", torch.zeros(self.width))
        return model


def waiting_for(lab, node):
    """The bytes at the broker, and those of them that do not expire."""
    messages = [one for lane in Lane for one in lab.broker.declare(node, MAIN, lane).messages]
    return sum(len(one.body) for one in messages), sum(len(one.body) for one in messages if one.expires == math.inf)


@pytest.mark.parametrize("width", [50_000, 500_000], ids=["inline", "in chunks"])
def test_the_broker_holds_two_rounds_for_a_node_that_is_offline_and_they_expire(lab, width):
    cohort, size = lab.cohort(), 4 * width
    lab.stop("nice")
    for schedule in (fedmq.Sync(quorum=1), fedmq.Buffered(1)):
        (experiment := Experiment(Wide(width=width), cohort, schedule=schedule)).run(8)
    with lab.federation() as federation:  # A new process has not heard the node, and sends it no round at all.
        Experiment(Wide(width=width), fedmq.Cohort(federation, cohort), schedule=fedmq.Sync(quorum=1)).run(3)
    held, lasting = waiting_for(lab, "nice")
    assert size < held < 3 * size and lasting < 5000

    for number in range(4):
        statuses = experiment.deliver(f"model{number}", to="nice", timeout=0.05)
    assert "Deliver it again when the node is back" in str(statuses) and waiting_for(lab, "nice")[1] < 2.5 * size
    lab.start("nice")
    assert experiment.deliver("model3", to="nice", timeout=60) == {"nice": "delivered"}
    assert next(Experiment(Wide(width=width), cohort).rounds(1)).nodes == ("lyon", "nice")


def test_many_runs_leave_the_researcher_as_it_was(simulate):
    cohort, gone = simulate({"lyon": table(60, 1)}).search(), []
    for _ in range(6):
        (experiment := Experiment(Linear(), cohort)).run(1)
        gone.append(experiment.directory)
    del experiment
    gc.collect()
    until(lambda: not [name for name in list(cohort.client.channels) if name.startswith("run-")])
    held = [file.path for file in psutil.Process().open_files()]
    assert not [path for path in gone if path.exists() or any(file.startswith(str(path)) for file in held)]
