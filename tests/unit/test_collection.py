"""Waiting for replies, driven without a broker or a clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmq import PlanError, RoundError
from fedmq.researcher.client.collection import APPROVAL_PENDING, OFFLINE, SENT, Awaited, Collection, WaitPolicy
from fedmq.researcher.client.notices import Notices
from fedmq.researcher.client.presence import Presence
from fedmq.shared.serde.messages import Computed, Failure, Phase, Reply, Status, Ticket

NODES = ["a", "b", "c"]
NOW, EARLIER = Ticket("run", 2, "train"), Ticket("run", 1, "train")


def waiting():
    collection = Collection(interval=3)
    collection.expect(NODES, NOW, attempt=5, now=0)
    return collection


MESSAGES = st.one_of(
    st.builds(Status, st.sampled_from([NOW, EARLIER]), st.sampled_from(Phase)),
    st.builds(
        Reply,
        st.sampled_from([NOW, EARLIER]),
        st.integers(4, 5),
        st.one_of(st.builds(Computed, st.integers(1, 9)), st.just(Failure("PlanError", ""))),
    ),
)


@given(st.lists(st.tuples(st.sampled_from([*NODES, "stranger"]), MESSAGES, st.floats(0, 20))))
def test_only_a_nodes_first_reply_to_this_question_counts(events):
    collection, first, now = waiting(), {}, 0.0
    for node, message, pause in events:
        now += pause
        assert not first.keys() & collection.to_remind(now)
        collection.receive(node, message, now)
        if isinstance(message, Reply) and message.ticket == NOW and node in NODES:
            given_up = isinstance(message.result, Failure) and message.attempt < 5
            first = first if given_up else {node: message} | first
        results = {name: reply for name, reply in first.items() if not isinstance(reply.result, Failure)}
        assert {name: collection.nodes[name].reply for name in collection.answered} == results
        assert set(collection.failed) == first.keys() - results.keys()
        if collection.failed:
            pytest.raises(PlanError, collection.complete, WaitPolicy(), now)
        else:
            assert collection.complete(WaitPolicy(), now) == (len(first) == 3)
    assert set(collection.to_remind(now + 16)) == set(NODES) - first.keys()


def test_a_node_that_reports_progress_is_never_reminded_and_a_silent_one_ever_less_often():
    collection, reminders = waiting(), {node: [] for node in NODES}
    for now in range(1, 60):
        if now % 2:
            collection.receive("a", Status(NOW, Phase.WORKING), now)
        for node in collection.to_remind(now):
            reminders[node].append(now)
    assert reminders["a"] == [] and reminders["b"] == [3, 6, 12, 24, 39, 54]
    assert collection.nodes["b"].state == OFFLINE


def test_quorum_and_timeout():
    collection = waiting()
    collection.receive("a", Reply(NOW, 5, Computed(1)), 1)
    collection.receive("b", Status(NOW, Phase.APPROVAL, "Ask its owner."), 1)
    assert collection.complete(WaitPolicy(quorum=1), 1) and not collection.complete(WaitPolicy(quorum=2), 1e9)
    assert not collection.complete(WaitPolicy(1, 10), 9.9) and collection.complete(WaitPolicy(1, 10), 10)
    with pytest.raises(RoundError, match=r"1 of 3 .* 2 are needed.*b \(approval pending. Ask its owner\), c \(offline"):
        collection.complete(WaitPolicy(2, 10), 10)


def test_a_failure_is_borne_only_while_the_quorum_is_in_reach():
    collection, wait = waiting(), WaitPolicy(2, 600, bears_failures=True)
    collection.receive("a", Reply(NOW, 5, Failure("PlanError", "It broke.")), 1)
    collection.receive("b", Reply(NOW, 5, Computed(1)), 1)
    assert not collection.complete(wait, 1)
    collection.receive("c", Reply(NOW, 5, Computed(1)), 1)
    assert collection.complete(wait, 1)
    collection.fail("c", RoundError("It is unsound.", node="c"))
    with pytest.raises(PlanError, match=r"(?s)^a: It broke.*1 of 3 nodes, and 2 are needed.*c: It is unsound"):
        collection.complete(wait, 1)


def test_a_slow_node_earns_more_requests_only_by_reading_the_earlier_ones():
    presence = Presence()
    assert not presence.is_listening("a")
    presence.heard("a", presence.probe("a").ticket, is_latest=False)
    presence.missed("a")
    probe = presence.probe("a")
    assert presence.is_listening("a")
    presence.missed("a")
    presence.heard("a", EARLIER, is_latest=False)
    assert not presence.is_listening("a")
    presence.heard("a", probe.ticket, is_latest=False)
    assert presence.is_listening("a")
    presence.missed("a")
    presence.heard("a", probe.ticket, is_latest=False)
    assert not presence.is_listening("a")


def test_each_pending_approval_is_told_once(capsys):
    notices = Notices()
    study, plan = (APPROVAL_PENDING, "The study."), (APPROVAL_PENDING, "The plan.")
    for state, detail in (study, (SENT, ""), study, plan, ("queued", ""), plan):
        notices.watch({"graz": Awaited(Ticket("run", 1, "step"), 1, 1.0, 0.0, state, detail)}, None)
    told = capsys.readouterr().err.splitlines()
    assert told == [f"Waiting for graz: approval pending. The {what}." for what in ("study", "plan")]
