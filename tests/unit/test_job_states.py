"""A job's states, and the authorisation of a request, with no clock, database or broker."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmq import Policy, PolicyError
from fedmq.node.governance.authorize import Standing, authorize
from fedmq.node.governance.commands import rule_of
from fedmq.node.jobs.states import TRANSITIONS, WITH_THREAD, Event, State, after
from fedmq.node.state.approvals import APPROVED, Approval
from fedmq.node.state.catalog import Dataset
from fedmq.node.state.reading import Reading
from fedmq.shared.serde.messages import (
    BUILT_IN,
    Assignment,
    Compute,
    Gradients,
    Phase,
    Request,
    Setup,
    Submit,
    Ticket,
    Train,
)


@given(st.lists(st.sampled_from(Event), max_size=30))
def test_a_job_has_one_thread_at_most_and_never_starts_while_held_or_once_withdrawn(events):
    state, threads, held, withdrawn = State.WAITING, 0, False, False
    for event in events:
        if event in (Event.END, Event.STUMBLE) and not threads:
            continue
        before, state = state, after(state, event)
        if state is State.RUNNING and before is not State.RUNNING:
            assert not (threads or held or withdrawn)
            threads += 1
        threads -= event in (Event.END, Event.STUMBLE)
        held = state is State.HELD
        withdrawn |= event is Event.WITHDRAW
        assert (state in WITH_THREAD) == bool(threads)
        assert (state is State.DONE) == (withdrawn and not threads)


def test_every_state_has_a_row_and_only_done_is_final():
    assert {state for state in State if not TRANSITIONS[state]} == {State.DONE}


PLAN = Setup("PLAN = None", "torch", {})
DATASET = Dataset("data", [], 50, 50, {}, None, "data.1", Reading(), None, "table", [], 1)


def standing(*uses, **changes):
    policy = Policy(datasets={"data": {"allow": list(uses), "researchers": ["ann"]}})
    approvals = {PLAN.plan_hash: Approval(PLAN.plan_hash, "ann.1", "data", (), 0, APPROVED, "", "owner", 0, until=100)}
    usual = Standing(
        "lyon", frozenset(["lyon"]), "ann", policy, DATASET, False, approvals, "", None, False, None, False, now=50
    )
    return dataclasses.replace(usual, **changes)


def request(command, setup):
    return Request(Ticket("run", 1, "train"), 0, command, setup, {"lyon": Assignment("data")})


@pytest.mark.parametrize(
    ("command", "setup", "use"),
    [
        (Compute("moments"), BUILT_IN, "stats"),
        (Compute("a-step-of-tomorrow"), BUILT_IN, "stats"),
        (Compute("tree-histograms"), BUILT_IN, "boost"),
        (Compute("moments"), PLAN, "train"),
        (Compute("evaluate"), PLAN, "evaluate"),
        (Submit(), PLAN, "evaluate"),
        (Gradients(0), PLAN, "train"),
        (Train(epochs=1), PLAN, "train"),
    ],
)
def test_each_command_needs_its_use_its_approval_and_a_node_that_is_not_paused(command, setup, use):
    asked = request(command, setup)
    assert authorize(asked, standing(use)).hold is None
    pytest.raises(PolicyError, authorize, asked, standing("pointers")).match(f"does not allow '{use}'")
    assert authorize(asked, standing(use, paused=True)).hold.phase == Phase.PAUSED
    for unapproved in (standing(use, approvals={PLAN.plan_hash: None}), standing(use, now=100)):
        clearance = authorize(asked, unapproved)
        assert (bool(clearance.hold), clearance.to_submit) == ((True, (PLAN,)) if setup is PLAN else (False, ()))
    if not isinstance(command, Submit):
        pytest.raises(PolicyError, authorize, asked, standing(use, budgeted=True)).match("privacy budget")
    assert rule_of(asked).journaled == isinstance(command, Train)
