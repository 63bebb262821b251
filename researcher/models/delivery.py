"""Offering a trained model to nodes. It is sent once for all, and waits at the broker for one that is away."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

from fedmq.broker.parcels import Outgoing
from fedmq.researcher.client.channel import Answer, Call
from fedmq.researcher.client.client import Client
from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.client.notices import Notices
from fedmq.researcher.models.trained import Trained
from fedmq.researcher.training.checks import require_local_layers, require_own
from fedmq.shared.errors import ConfigError, PolicyError
from fedmq.shared.serde.messages import MAX_CARD, REFUSED, Deliver, Request, Submitted, Ticket
from fedmq.shared.text import Tabular, checked_name, listed, visible

_OFFLINE = "It gets the model when it is back. After a week, or if the broker loses it, deliver it again."


class Deliveries(Tabular, dict[str, str]):
    """Each node's status: "delivered", "pending" until its owner approves the plan, or "offline"."""

    _left = 3

    def __init__(self, answers: dict[str, Submitted]) -> None:
        super().__init__({node: answer.status for node, answer in answers.items()})
        self._answers = answers

    def _table(self) -> list[list[str]]:
        return [["node", "status", ""], *([node, one.status, one.detail] for node, one in self._answers.items())]


@dataclass(frozen=True)
class Delivery:
    client: Client
    trained: Trained
    name: str
    intended_use: str

    def to(self, nodes: Sequence[str], timeout: float) -> Deliveries:
        """A refusal is raised once the others have answered."""
        answers = dict.fromkeys(nodes, Submitted("offline", detail=_OFFLINE))
        answers |= {node: one.expect(Submitted) for node, one in self._answers(self._call(nodes), timeout).items()}
        if refused := [node for node, answer in answers.items() if answer.status == REFUSED]:
            others = listed(f"{node} ({answer.status})" for node, answer in answers.items() if node not in refused)
            reasons = "".join(f"\n{node}: {visible(answers[node].detail[:500])}" for node in refused)
            raise PolicyError(f"{listed(refused)} refused the model. The others: {others}.{reasons}")
        return Deliveries(answers)

    def _call(self, nodes: Sequence[str]) -> Call:
        trained, run, round = self.trained, self.trained.run, self.trained.round
        checked_name(self.name, "model")
        require_local_layers(run, nodes, round, "Deliver it to the others, with `to=`")
        inputs = trained.description.inputs
        if trained.description.is_by_site and (strangers := [node for node in nodes if node not in inputs.sites]):
            raise ConfigError(
                f"A column of this model is derived by site, and {listed(strangers)} is not among them. Deliver it to "
                "the others, with `to=`, and send an export there."
            )
        if run.local:
            require_own(run)
        trained.rehearse()
        if len(card := trained.card(self.intended_use)) > MAX_CARD:
            raise ConfigError(f"A model's card has at most {MAX_CARD:,} characters. Shorten its intended use.")
        command = Deliver(self.name, run.id, round, inputs, tuple(run.local), card)
        assignments = {
            one.node: run.assignment(one, run.state_of(one.node, round)) for one in run.datasets if one.node in nodes
        }
        request = Request(Ticket(run.id, 0, secrets.token_hex(8)), time.time_ns(), command, run.setup, assignments)
        assets = Outgoing("assets", run.directory.path / "assets", shared=True)
        return Call(request, nodes, [self.client.parcel("weights", trained.weights), assets])

    def _answers(self, call: Call, timeout: float) -> dict[str, Answer]:
        """The `timeout` counts from when all of the model has left."""
        answers: dict[str, Answer] = {}
        with self.client.own_channel() as channel:
            channel.post([call])
            watcher = Notices().watch
            while channel.open_calls and channel.is_sending:
                answers |= channel.wait(WaitPolicy(0, 0.1), watcher)
            return answers | channel.wait(WaitPolicy(0, timeout), watcher)
