"""The secure sum of a step: its trips, what a researcher sees of it, and what a changed client or a restart can do."""

import dataclasses
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedmq import PolicyError, ProtocolError
from fedmq.researcher.client.totals import Context, Totals
from fedmq.shared.algorithms.histogram import Histogram
from fedmq.shared.errors import SessionLostError
from fedmq.shared.privacy.secure_sum import exact
from fedmq.shared.serde.messages import Compute, SecureCall
from support import hospitals, until

NODES = ("lyon", "nice", "oslo")
POOLED = pd.concat(hospitals().values())
COMMON = Histogram("a", np.array([-9.0, 0, 9]))
POOLED_ONLY = Histogram("a", np.array([-9.0, -1.5, 9]))  # Some site has under five patients in the first bin.
RARE = Histogram("a", np.array([-9.0, POOLED.a.nsmallest(2).mean(), 9]))


class ChangedClient:
    """Makes each trip by hand, on one channel and in one session."""

    def __init__(self, cohort):
        self._totals, self._channel = Totals(cohort.client, cohort, True, Context()), cohort.client.new_channel()
        self._session = self._totals._open_session(self._channel)

    def trip(self, step, stages=(), number=None):
        ticket = self._channel.next_number()
        call = SecureCall(self._session.id, number or ticket, self._session.unsent_keys)
        parcels = [self._totals._client.parcel("arguments", dataclasses.asdict(step))]
        parcels += [self._totals._client.parcel("counts", stages)] if stages else []
        answers = self._totals._ask(self._channel, ticket, Compute(step.name, secure=call), parcels)
        return [answer.tree() for answer in answers.values()]


def total(replies):
    return exact.total([reply["sums"] for reply in replies], exact.Shapes(**replies[0]["shapes"]))


def counts_of(replies):
    return [reply["counts"] for reply in replies]


@pytest.fixture
def lab(open_lab):
    return open_lab(nodes=NODES, reminder_seconds=0.05)


def test_a_secure_step_takes_one_trip_and_leaves_only_its_audit_entry(lab):
    nodes = lab.cohort().summing()
    for _ in range(3):
        assert nodes.sum(COMMON)["counts"][:, 0].tolist() == np.histogram(POOLED.a, COMMON.edges)[0].tolist()
    assert nodes.sum(POOLED_ONLY)["counts"][:, 0].tolist() == np.histogram(POOLED.a, POOLED_ONLY.edges)[0].tolist()
    events = Counter(event.get("command") for event in lab.listing("lyon", "audit", "show"))
    assert events["statistic histogram"] == 3 + 2 and events["session"] >= 1
    assert not (lab.homes["lyon"].path / "runs").exists()


def test_what_the_researcher_carries_is_uniform_and_new_each_time(cohort):
    client, step = ChangedClient(cohort), Histogram("a", np.linspace(-9, 9, 4000))
    first, second = client.trip(step), client.trip(step)
    sums, counts = [reply["sums"] for reply in first], [words for _, words in counts_of(first)]
    for words in (*sums, sum(sums), sums[0] - second[0]["sums"], *counts, sum(counts)):
        assert stats.chisquare(np.bincount(words.view(np.uint8))).pvalue > 1e-9


def test_nodes_that_were_asked_different_things_give_no_total(cohort):
    client, other = ChangedClient(cohort), Histogram("b", COMMON.edges)
    first, second = client.trip(COMMON), client.trip(other)
    assert total(first) and total(second) and total([first[0], *second[1:]]) is None


def test_nothing_else_is_masked_under_a_calls_number(cohort):
    client = ChangedClient(cohort)
    client.trip(COMMON, number=5)
    for number in (5, 4):
        pytest.raises(SessionLostError, client.trip, Histogram("b", COMMON.edges), number=number)


def test_only_the_nodes_own_counts_of_this_very_question_are_taken(cohort):
    client = ChangedClient(cohort)
    easier, first = counts_of(client.trip(POOLED_ONLY)), client.trip(RARE)
    assert total(first) is None
    (statement, words), *others = honest = counts_of(first)
    for stage, words_of_error in (
        (easier, "of another question"),
        ([(statement, words + 100), *others], "not those that were signed"),
        ([(statement, words.view(np.int32)), *others], "not those that were signed"),
        (others, "lack those of a node"),
        ([easier[0], *others], "of another question"),
        (counts_of(ChangedClient(cohort).trip(RARE)), "do not agree"),
    ):
        pytest.raises(ProtocolError, client.trip, RARE, [stage]).match(words_of_error)
    pytest.raises(PolicyError, client.trip, RARE, [honest]).match("Over all nodes together")
    assert total(client.trip(POOLED_ONLY, [easier]))["counts"].sum() == len(POOLED)


def test_a_session_needs_as_many_nodes_as_each_owner_asks(lab):
    cohort = lab.cohort()
    assert cohort.summing().is_secure and not cohort.without("oslo").summing().is_secure
    lab.set_rules("oslo", min_secure_nodes=4)
    pytest.raises(PolicyError, cohort.describe).match("^oslo: .*min_secure_nodes")
    assert not lab.cohort().summing().is_secure
    unlisted = dataclasses.replace(cohort[0], node="ann")
    with pytest.raises(ProtocolError, match="no node"):
        Totals(cohort.client, [*cohort[:2], unlisted], True, Context()).sum(COMMON)


@pytest.mark.parametrize("after", range(1, 14, 2))
def test_a_node_that_restarts_at_any_point_leaves_the_total_right(lab, after):
    cohort, posts = lab.cohort(), []
    lab.meddle = lambda sender, post: [post] if sender != "nice" or posts.append(post) or len(posts) < after else []
    running = lab.background(cohort.glm, "y", ["a", "b"])
    until(lambda: len(posts) >= after or running.done())
    lab.stop("nice")
    lab.meddle = lambda sender, post: [post]
    lab.wipe_broker()
    lab.start("nice")
    assert running.result(60).params.tolist() == cohort.glm("y", ["a", "b"], secure=False).params.tolist()
