"""Nodes that are slow, away, added or dropped, and work that is cancelled."""

import time

import numpy as np
import pytest
import torch

import fedmq
from fedmq import Experiment, RoundError
from support import hospitals, until
from support.commands import cli
from support.plans import Linear, flat, gradient
from support.trial import in_background

pytestmark = pytest.mark.slow

NODES = ("lyon", "nice", "oslo")


class Momentum(Linear):
    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=self.lr, momentum=0.5)


class Endless(Linear):
    def loss(self, model, batch):
        time.sleep(3600)


def oracle(start, participants):
    """Each node's momentum moves only in the rounds that counted it."""
    w, velocity, frames = start, {}, hospitals()
    for nodes in participants:
        for node in nodes:
            velocity[node] = 0.5 * velocity.get(node, 0) + gradient(frames[node], w)
        w = np.average([w - 0.1 * velocity[n] for n in nodes], axis=0, weights=[len(frames[n]) for n in nodes])
    return w


@pytest.fixture
def lab(open_lab):
    return open_lab(nodes=NODES, approval=False, reminder_seconds=0.1)


def released(lab, node):
    return [event["round"] for event in lab.events(node, "release")]


def test_a_late_reply_counts_for_nothing_and_its_node_rejoins_with_the_right_state(lab, tmp_path):
    cohort, late = lab.cohort(), []

    def continued(schedule):
        return Experiment(Momentum(), cohort, tmp_path / "run", batch_size=None, schedule=schedule)

    start = flat(continued(fedmq.Sync()).model())
    continued(fedmq.Sync()).run(1)
    lab.meddle = lambda sender, post: late.append(post) or [] if sender == "oslo" else [post]
    continued(fedmq.Sync(quorum=2)).run(2)
    until(lambda: released(lab, "oslo") == [1, 2])
    lab.meddle = lambda sender, post: [*late, post] if sender == "oslo" else [post]
    (experiment := continued(fedmq.Sync())).run(4)
    reports = list(experiment.rounds(4))
    assert [report.missing for report in reports] == [(), ("oslo",), (), ()]
    np.testing.assert_allclose(flat(experiment.model()), oracle(start, [r.nodes for r in reports]), atol=1e-12)


def test_a_node_that_comes_back_skips_the_rounds_that_it_missed(lab, tmp_path):
    cohort = lab.cohort()
    lab.stop("oslo")
    experiment = Experiment(Momentum(), cohort, tmp_path / "run", batch_size=None, schedule=fedmq.Sync(2, 0.3))
    start = flat(experiment.model())
    with pytest.raises(RoundError, match=r"3 are needed.*oslo \(offline"):
        Experiment(Momentum(), cohort, schedule=fedmq.Sync(timeout=0.5)).run(1)
    until(lambda: in_background(experiment.run, 3).exception() is None)  # A first worker may take longer than 0.3 s.
    experiment = Experiment(Momentum(), cohort, tmp_path / "run", batch_size=None)
    running = in_background(experiment.run, 4)
    until(lambda: 4 in released(lab, "lyon"))
    lab.start("oslo")
    running.result(60)
    assert [e["round"] for e in lab.events("oslo", "release") if e["run"] == experiment._run.id] == [4]
    expected = oracle(start, [NODES[:2]] * 3 + [NODES])
    np.testing.assert_allclose(flat(experiment.model()), expected, atol=1e-12)


def test_nodes_join_and_leave_on_resuming(lab, tmp_path):
    federation = lab.connect()
    cohort = federation.search("data")
    first = Experiment(Momentum(), cohort.without("oslo"), tmp_path / "run", batch_size=None)
    start = flat(first.model())
    first.run(2)
    with pytest.warns(match="oslo joins; lyon leaves"):
        Experiment.resume(tmp_path / "run", federation, cohort=cohort.without("lyon")).run(4)
    with pytest.warns(match="lyon joins"):
        (last := Experiment(Momentum(), cohort, tmp_path / "run", batch_size=None)).run(5)
    expected = oracle(start, [NODES[:2]] * 2 + [NODES[1:]] * 2 + [NODES])
    np.testing.assert_allclose(flat(last.model()), expected, atol=1e-12)


def test_buffered_equals_fedbuff_on_the_order_that_happened_also_across_a_restart(lab, tmp_path):
    def opened(federation):
        cohort = federation.search("data")
        return Experiment(Linear(), cohort, tmp_path / "run", batch_size=None, schedule=fedmq.Buffered(2))

    with lab.federation() as federation:
        models = [flat(opened(federation).model())]
        lab.owner("oslo", "pause")
        opened(federation).run(4)
    lab.owner("oslo", "unpause")
    lab.owner("lyon", "pause")
    (experiment := opened(lab.connect())).run(8)
    frames, records = hospitals(), experiment._run.directory.records
    assert records[4].asked == {"nice": 5, "oslo": 1}
    for number, record in enumerate(records, 1):
        changes = [
            -0.1 * gradient(frames[node], models[asked - 1]) / np.sqrt(1 + number - asked)
            for node, asked in record.asked.items()
        ]
        models.append(models[-1] + np.average(changes, axis=0, weights=[len(frames[n]) for n in record.asked]))
    np.testing.assert_allclose(flat(experiment.model()), models[-1], atol=1e-12)


def running_job(lab, node):
    return until(lambda: [job for job in lab.listing(node, "job", "list") if job["status"] == "running"])[0]


def test_cancel_stops_running_work_and_a_node_that_was_offline_never_starts_it(lab):
    experiment = Experiment(Endless(), lab.cohort())
    lab.stop("oslo")
    running = in_background(experiment.run, 1)
    running_job(lab, "lyon")
    sent_before = len(lab.links["ann"].posts)
    experiment.cancel()
    with pytest.raises(RoundError, match="cancelled"):
        running.result(60)
    # Reminders expire, but the cancellation itself must outlast the time that `cancel` waits.
    assert [post for post in lab.links["ann"].posts[sent_before:] if post.ttl is None and "oslo" in post.to]
    lab.start("oslo")
    until(lambda: lab.events("oslo", "failure") or lab.events("oslo", "refusal"))
    for node in NODES:
        until(lambda node=node: not lab.listing(node, "job", "list"))
        until(lambda node=node: not list((lab.homes[node].path / "scratch").glob("*")))
    assert not (lab.homes["oslo"].path / "scratch").exists()  # No worker was ever made there.


def test_an_owner_cancels_a_job_and_the_researcher_may_ask_again(lab):
    experiment = Experiment(Endless(), lab.cohort().only("lyon"))
    for _ in range(2):
        running = in_background(experiment.run, 1)
        lab.owner("lyon", "job", "cancel", running_job(lab, "lyon")["id"])
        with pytest.raises(fedmq.PolicyError, match="^lyon: The node's owner cancelled"):
            running.result(60)
    until(lambda: not list((lab.homes["lyon"].path / "scratch").glob("*")))


def test_a_cancelled_run_continues_to_the_same_end(simulate, tmp_path):
    cohort = simulate(hospitals()).search()
    experiment = Experiment(Momentum(), cohort, tmp_path, batch_size=None)
    start, rounds = flat(experiment.model()), experiment.rounds(4)
    next(rounds)
    cli("run", "cancel", tmp_path)
    with pytest.raises(RoundError, match="cancelled"):
        list(rounds)
    experiment.run(4)
    np.testing.assert_allclose(flat(experiment.model()), oracle(start, [NODES] * 4), atol=1e-12)
