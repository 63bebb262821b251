"""Offering a trained model to nodes. It is sent once for all, and waits at the broker for one that is away.

At most two models wait there for a node. The researcher's home counts them, in `undelivered/NODE`.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedmq.broker.parcels import Outgoing
from fedmq.researcher.client import attempts
from fedmq.researcher.client.channel import Answer
from fedmq.researcher.client.client import Client
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.client.dispatch import Call
from fedmq.researcher.client.notices import Notices
from fedmq.researcher.models.trained import Trained
from fedmq.researcher.training.checks import require_local_layers, require_own
from fedmq.shared import checks, files
from fedmq.shared.algorithms.step import Summable
from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.errors import ConfigError, PolicyError
from fedmq.shared.models.description import Description
from fedmq.shared.serde.messages import MAX_CARD, REFUSED, Assignment, Deliver, Request, Submitted, Ticket
from fedmq.shared.text import Tabular, checked_name, listed, visible
from fedmq.shared.weights import Weights

_NO_RUN = "built-in"
_OFFLINE = "It gets the model when it is back. After a week, or if the broker loses it, deliver it again."
_NOT_SENT = "Two models were already left for it, and this one was not. Deliver it again when the node is back."
_MOST_WAITING = 2


class Deliveries(Tabular, dict[str, str]):
    """Each node's status: "delivered", "pending" until its owner approves the plan, or "offline"."""

    _left = 3

    def __init__(self, answers: dict[str, Submitted]) -> None:
        super().__init__({node: answer.status for node, answer in answers.items()})
        self._answers = answers

    def _table(self) -> list[list[str]]:
        return [["node", "status", ""], *([node, one.status, one.detail] for node, one in self._answers.items())]


def recipients(client: Client, to: object, datasets: Sequence[NodeDataset]) -> list[str]:
    """The nodes that `to` names, as a cohort or by their names. With None, those of the `datasets`."""
    if to is None or isinstance(to, Summable):
        cohort: Any = datasets if to is None else to
        to = [*(dataset.node for dataset in cohort), *getattr(to, "absent", ())]
    if not (nodes := client.known(checks.words(to, "`to` is a cohort, or the names of nodes"))):
        raise ConfigError("`to` names no node.")
    return nodes


def of_run(client: Client, trained: Trained, name: str, intended_use: str, nodes: Sequence[str]) -> Call:
    run, round = trained.run, trained.round
    require_local_layers(run, nodes, round, "Deliver it to the others, with `to=`")
    if run.local:
        require_own(run)
    trained.rehearse()
    command = _command(name, run.name, trained.description, tuple(run.local), trained.card(intended_use), nodes)
    assignments = {
        one.node: run.assignment(one, run.state_of(one.node, round)) for one in run.datasets if one.node in nodes
    }
    request = Request(Ticket(run.name, 0, secrets.token_hex(8)), _attempt(client), command, run.setup, assignments)
    assets = Outgoing("assets", run.directory.whole(run.directory.path / "assets"), shared=True)
    return Call(request, nodes, [client.parcel("weights", trained.weights), assets])


@dataclass(frozen=True)
class Offer:
    """A built-in model, which was fitted on these `datasets`."""

    name: str
    description: Description
    card: str
    weights: Weights
    datasets: Sequence[NodeDataset]


def of_built_in(client: Client, offer: Offer, nodes: Sequence[str]) -> Call:
    command = _command(offer.name, _NO_RUN, offer.description, (), offer.card, nodes)
    assignments = {one.node: Assignment(one.dataset) for one in offer.datasets if one.node in nodes}
    ticket = Ticket(_NO_RUN, 0, secrets.token_hex(8))
    request = Request(ticket, _attempt(client), command, offer.description.setup, assignments)
    return Call(request, nodes, [client.parcel("weights", offer.weights), client.parcel("assets", {})])


def _attempt(client: Client) -> int:
    """By this a node tells a new delivery from a late one, whichever run it is of."""
    return attempts.next_number(client.home.path / "deliveries")


def _command(
    name: str, run: str, description: Description, local: tuple[str, ...], card: str, nodes: Sequence[str]
) -> Deliver:
    inputs = description.inputs
    if description.is_by_site and (strangers := [node for node in nodes if node not in inputs.sites]):
        raise ConfigError(
            f"A column of this model is derived by site, and {listed(strangers)} is not among them. Deliver it to "
            "the others, with `to=`, and send an export there."
        )
    if len(card) > MAX_CARD:
        raise ConfigError(f"A model's card has at most {MAX_CARD:,} characters. Shorten its intended use.")
    return Deliver(checked_name(name, "model"), run, description.round, inputs, local, card)


def deliver(client: Client, call: Call, timeout: float) -> Deliveries:
    """A refusal is raised once the others have answered."""
    checks.number("timeout", timeout, lambda seconds: seconds > 0, "a number of seconds")
    waiting = {node: client.home.path / "undelivered" / node for node in call.nodes}
    counts = {node: attempts.stored_number(path) for node, path in waiting.items()}
    call = replace(call, waits_for=[node for node in call.nodes if counts[node] < _MOST_WAITING])
    answers = {}
    answered = _answers(client, call, timeout)
    for node, path in waiting.items():
        if node in answered:
            path.unlink(missing_ok=True)
            answers[node] = answered[node].expect(Submitted)
        else:
            path.parent.mkdir(0o700, exist_ok=True)
            files.write(path, str(counts[node] + 1))
            answers[node] = Submitted("offline", detail=_OFFLINE if node in call.waits_for else _NOT_SENT)
    if refused := [node for node, answer in answers.items() if answer.status == REFUSED]:
        others = listed(f"{node} ({answer.status})" for node, answer in answers.items() if node not in refused)
        reasons = "".join(f"\n{node}: {visible(answers[node].detail[:500])}" for node in refused)
        raise PolicyError(f"{listed(refused)} refused the model. The others: {others}.{reasons}")
    return Deliveries(answers)


def _answers(client: Client, call: Call, timeout: float) -> dict[str, Answer]:
    """The `timeout` counts from when all of the model has left."""
    answers: dict[str, Answer] = {}
    with client.own_channel() as channel:
        channel.post([call])
        watcher = Notices().watch
        while channel.open_calls and channel.is_sending:
            answers |= channel.wait(WaitPolicy(0, 0.1), watcher)
        return answers | channel.wait(WaitPolicy(0, timeout), watcher)
