"""The researcher's one call for any step: step in, total out, clear or secure."""

import copy
import secrets
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from fedmq.broker.parcels import Outgoing
from fedmq.researcher.client.attempts import FIRST_ATTEMPT
from fedmq.researcher.client.channel import Answer, Answers, Channel, OpenedSession, Traffic, Watcher
from fedmq.researcher.client.client import Client
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.client.dispatch import Call
from fedmq.researcher.client.notices import Notices
from fedmq.researcher.client.record import Record
from fedmq.shared.algorithms.step import Nodes, ResumableNodes, Step, Sums, UnlikeSums
from fedmq.shared.data.schema import NodeDataset, Schema
from fedmq.shared.errors import ConfigError, PolicyError, ProtocolError, RoundError, SessionLostError, require
from fedmq.shared.privacy.secure_sum import exact
from fedmq.shared.serde.messages import (
    BUILT_IN,
    Assignment,
    Command,
    Compute,
    Computed,
    OpenSession,
    Request,
    SecureCall,
    SessionOpened,
    Setup,
    Side,
    Ticket,
)
from fedmq.shared.text import listed
from fedmq.shared.versions import PROTOCOL

_Result = TypeVar("_Result")
MAX_SUMS = 1 << 30  # bytes of one node's answer to a step
_SESSIONS = 10  # that one step may lose, to restarts and changes of policy
_TRIPS = 64  # for pooled counts, in one step
_EACH_ALONE = (
    "A column differs by node, so each node must meet the thresholds alone. That is not so if its owner derives it, "
    "with `fedmq node dataset update NAME --derive`."
)


class NodesMissing(RoundError):
    """Only the nodes that `answered` did so in time, which a quorum allows. The others have their `reasons`."""

    def __init__(self, answers: Answers) -> None:
        super().__init__(f"Only {listed(answers)} answered in time.")
        self.answered, self.reasons = list(answers), answers.reasons


@dataclass(frozen=True)
class Context:
    """What goes with each step beside its arguments. The defaults are those of a statistic, which belongs to no run.

    If it `is_pinned`, each dataset must still be the one that the search found.
    """

    run: str | None = None
    attempt: int = FIRST_ATTEMPT
    setup: Setup = BUILT_IN
    side: Side = Side.EVERY
    round: int = 0
    assignment: Callable[[NodeDataset], Assignment] = lambda one: Assignment(one.dataset, preparation=one.preparation)
    attached: Sequence[Outgoing] = ()
    wait: WaitPolicy = field(default_factory=WaitPolicy)
    watcher: Watcher = field(default_factory=lambda: Notices().watch)
    traffic: Traffic = field(default_factory=Traffic)
    record: Record | None = None
    is_pinned: bool = False


def can_be_secure(datasets: Sequence[NodeDataset]) -> bool:
    """Whether the cohort is large enough for every owner."""
    return max(2, *(one.min_secure_nodes for one in datasets)) <= len(datasets) <= exact.MAX_NODES


class Totals(ResumableNodes):
    """With `secure=None`, sums are secure wherever they can be."""

    def __init__(self, client: Client, datasets: Sequence[NodeDataset], secure: bool | None, context: Context) -> None:
        if secure and not 2 <= len(datasets) <= exact.MAX_NODES:
            raise ConfigError(f"A secure sum needs from 2 to {exact.MAX_NODES:,} nodes, not {len(datasets)}.")
        self._client, self._context = client, context
        self.schema = Schema(datasets)
        self.is_secure = can_be_secure(datasets) if secure is None else secure
        self._must_be_secure = self.is_secure and bool(secure or any(one.require_secure for one in datasets))
        self.pools_counts = self.is_secure and not any(
            one.local_thresholds or one.preparation.by_site for one in datasets
        )
        self._assignments = {one.node: context.assignment(one) for one in datasets}

    def in_the_clear(self) -> Nodes | None:
        return None if self._must_be_secure else Totals(self._client, self.schema.datasets, False, self._context)

    def each(self) -> Mapping[str, Nodes]:
        return {one.node: Totals(self._client, [one], False, self._context) for one in self.schema.datasets}

    def side(self, side: Side, holdout: float) -> "Totals":
        return self._with(side=side, setup=replace(self._context.setup, holdout=holdout)) if holdout else self

    @contextmanager
    def resumable(self, call: str) -> Iterator["Totals"]:
        """The same nodes, with a record. Outside a study it lies in the researcher's home, until the call has ended."""
        if self._context.record:
            yield self
            return
        with Record.unfinished(self._client.home.path, call, self.schema.datasets) as record:
            yield self._with(record=record)

    def checkpointed(self, question: object, work: Callable[[ResumableNodes], _Result]) -> _Result:
        assert self._context.record
        unrecorded = self._with(record=None, is_pinned=True)
        return self._context.record.total([PROTOCOL, question], self.schema.datasets, lambda: work(unrecorded))

    def _with(self, **changes: Any) -> "Totals":
        other = copy.copy(self)
        vars(other).update(_context=replace(self._context, **changes))
        return other

    def note(self, call: str, result: object) -> None:
        if record := self._context.record:
            from fedmq.researcher.client import showing  # It needs pandas and matplotlib.

            record.note(call, self.schema.datasets, showing.shown(result), lambda: showing.figure(result))

    def parts(self, step: Step[Any]) -> Mapping[tuple[str, ...], Sums]:
        arguments = asdict(step)  # type: ignore[call-overload]
        question = {"protocol": PROTOCOL, "step": step.name, "arguments": arguments, "secure": self.is_secure}
        if (setup := self._context.setup) != BUILT_IN:
            question |= {"plan": setup.plan_hash, "holdout": setup.holdout, "side": int(self._context.side)}
        try:
            if not (record := self._context.record):
                return self._asked(step.name, arguments)
            return record.total(question, self.schema.datasets, lambda: self._asked(step.name, arguments))
        except PolicyError as error:
            if self.is_secure and any(one.preparation.by_site for one in self.schema.datasets):
                error.advise(_EACH_ALONE)
            raise

    def _asked(self, name: str, tree: object) -> Mapping[tuple[str, ...], Sums]:
        command = Compute(name, self._context.side, self._context.round)
        with self._client.channel() as channel:
            arguments = self._client.parcel("arguments", tree)
            if self.is_secure:
                return {tuple(self._assignments): self._secure_total(channel, command, arguments)}
            answers = self._ask(channel, channel.next_number(), command, [arguments])
            return {(node,): _checked(node, answers[node].tree()) for node in self._assignments}

    def answers(self, command: Command, max_reply: int) -> dict[str, Answer]:
        """Each node's own answer to another command that changes nothing."""
        with self._client.channel() as channel:
            return self._ask(channel, channel.next_number(), command, [], max_reply)

    def _secure_total(self, channel: Channel, command: Compute, arguments: Outgoing) -> Sums:
        cohort = tuple((one.node, one.dataset) for one in self.schema.datasets)
        for sessions_left in reversed(range(_SESSIONS)):
            if cohort not in channel.sessions:
                channel.sessions[cohort] = self._open_session(channel)
            try:
                return self._in_session(channel, channel.sessions[cohort], command, arguments)
            except SessionLostError:
                del channel.sessions[cohort]
                if not sessions_left:
                    raise
        raise AssertionError

    def _open_session(self, channel: Channel) -> OpenedSession:
        """It is of the datasets alone, so it serves any criteria and any plan."""
        ticket = Ticket(channel.mailbox.name, 0, secrets.token_hex(16))
        assignments = {one.node: Assignment(one.dataset) for one in self.schema.datasets}
        request = Request(ticket, self._context.attempt, OpenSession(), BUILT_IN, assignments)
        answers = self._all_answers(channel, Call(request, list(assignments)))
        return OpenedSession(ticket.step, tuple(answer.expect(SessionOpened).key for answer in answers.values()))

    def _in_session(self, channel: Channel, session: OpenedSession, command: Compute, arguments: Outgoing) -> Sums:
        """One trip, and one more each time that the nodes need their pooled counts."""
        stages: list[list[object]] = []
        for _ in range(_TRIPS):
            call = SecureCall(session.id, channel.next_number(), session.unsent_keys)
            parcels = [arguments, self._client.parcel("counts", stages)] if stages else [arguments]
            answers = self._ask(channel, call.number, replace(command, secure=call), parcels)
            session.unsent_keys = ()
            replies = {node: answer.tree() for node, answer in answers.items()}
            try:
                if (total := _total(replies)) is not None:
                    return total
                stages.append([reply["counts"] for reply in replies.values()])
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise ProtocolError(f"The masked sums from {listed(answers)} are malformed: {error!r}.") from error
            require(all(stages[-1]), f"The masks of {listed(answers)} do not cancel: they were asked different things.")
        raise ProtocolError(f"The nodes still need their pooled counts after {_TRIPS} trips.")

    def _ask(
        self, channel: Channel, number: int, command: Command, parcels: list[Outgoing], max_reply: int = MAX_SUMS
    ) -> dict[str, Answer]:
        context = self._context
        ticket = Ticket(context.run or channel.mailbox.name, number, "step")
        request = Request(ticket, context.attempt, command, context.setup, self._assignments)
        attached = [*context.attached, *parcels]
        call = Call(request, list(self._assignments), attached, self._client.scratch, max_reply)
        answers = self._all_answers(channel, call)
        for one in self.schema.datasets if context.record or context.is_pinned else ():
            if answers[one.node].expect(Computed).revision != one.revision:
                raise RoundError("Its dataset was updated after the search. Search again.", node=one.node)
        return answers

    def _all_answers(self, channel: Channel, call: Call) -> dict[str, Answer]:
        with self._context.traffic.of(channel):
            answers = channel.ask(call, self._context.wait, self._context.watcher)
        if len(answers) < len(call.nodes):
            for answer in answers.values():
                answer.discard()
            raise NodesMissing(answers)
        return answers


def _checked(node: str, tree: object) -> Sums:
    if not isinstance(tree, dict) or not all(isinstance(array, np.ndarray) for array in tree.values()):
        raise ProtocolError("Its sums are not named arrays.", node=node)
    return tree


def _total(replies: Mapping[str, Mapping[str, Any]]) -> Sums | None:
    """None if the nodes need their pooled counts first."""
    shapes, *others = (reply["shapes"] for reply in replies.values())
    if any(other != shapes for other in others):
        kinds = {node: (reply["shapes"] or {}).values() for node, reply in replies.items()}
        raise UnlikeSums({node: dict(ChainMap(*own)) for node, own in kinds.items()})
    return shapes and exact.total([reply["sums"] for reply in replies.values()], exact.Shapes(**shapes))
