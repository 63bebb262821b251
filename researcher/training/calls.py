"""What a run asks of its nodes, and their answers as plain values."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from fedmq.broker.parcels import Outgoing
from fedmq.researcher.client.attempts import FIRST_ATTEMPT
from fedmq.researcher.client.channel import Answers, Channel, Traffic, Watcher
from fedmq.researcher.client.client import Client
from fedmq.researcher.client.collection import Awaited, WaitPolicy
from fedmq.researcher.client.dispatch import Call
from fedmq.researcher.client.notices import Notices
from fedmq.researcher.client.open_runs import Settlement
from fedmq.researcher.client.totals import Context, NodesMissing, Totals, can_be_secure
from fedmq.researcher.training import ending
from fedmq.researcher.training.aggregation import checked
from fedmq.researcher.training.aggregators import Mean
from fedmq.researcher.training.checks import require_local_layers
from fedmq.researcher.training.options import checked_threshold
from fedmq.researcher.training.run import Run
from fedmq.researcher.training.run_directory import RunDirectory
from fedmq.researcher.training.secure_rounds import Ask
from fedmq.shared.algorithms import evaluation
from fedmq.shared.algorithms.evaluation import Evaluation
from fedmq.shared.algorithms.labels import agreed_labels
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.data import literals
from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import ConfigError, PolicyError
from fedmq.shared.serde.messages import (
    TRAIN_STEP,
    Assignment,
    Cancel,
    Gradients,
    Labels,
    Request,
    Secrecy,
    Side,
    Ticket,
)
from fedmq.shared.weights import Weights

_SLACK = 256 << 20  # bytes that a reply may have beyond a few times the model
_CANCEL_SECONDS = 5
_SENT_ONCE = ("layout", "fixed", "assets")


@dataclass(frozen=True)
class Attempt:
    """One call of the user's. In it, what failed before is tried again, and an earlier cancellation no longer holds."""

    display: Notices = field(default_factory=Notices)
    number: int = FIRST_ATTEMPT
    traffic: Traffic = field(default_factory=Traffic)


class RunCalls:
    """Thread-safe, as long as only one thread trains."""

    def __init__(self, client: Client, run: Run) -> None:
        self._client, self._run, self.membership = client, run, client.membership
        self._offered: dict[Path, Outgoing] = {}
        self._resumed_at, self._lock = run.done, threading.Lock()
        self._measured_on: dict[str, NodeDataset] = {}
        self._names = run.manifest.names
        when_gone: Callable[[], None] = partial(client.runs.dropped, run.id)
        if run.directory.temporary:
            when_gone = partial(client.runs.remove_soon, self._names, list(run.manifest.datasets))
        self._when_gone = weakref.finalize(self, when_gone)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around whatever asks the nodes. A while after the last such block, they drop all but their states."""
        with self._client.runs.using(self._run.id, self._run.name, self._settlement):
            if self._run.done:  # An earlier process may have been killed before it could settle the run.
                self._client.runs.held_by(self._run.name, self._run.directory.records[-1].asked)
            yield

    def host(self) -> None:
        if not self._run.directory.temporary:
            self._client.owners.host(self._run.manifest.names, self._run.directory.path)

    def restart(self) -> None:
        """Give up the next round, so that it can be asked for anew. In a simulation, all names share their states."""
        run = self._run
        settle = None if self._client.owners.simulated else ending.settling(run, run.done + 1)
        run.restart()
        self._names.append(run.name)
        self._client.runs.rename(run.id, run.name, settle)
        self.host()

    def keep_for_fork(self) -> None:
        """A fork needs the run on its nodes, also after a run without a directory is gone."""
        self._when_gone.detach()

    def _settlement(self) -> Settlement:
        with self._lock:
            sent_once = sum(one.parcel.size for one in self._offered.values() if one.parcel.label in _SENT_ONCE)
        return ending.settlement(self._run, list(self._measured_on.values()), sent_once)

    @property
    def channel(self) -> Channel:
        """That of the run's rounds."""
        return self._client.run_channel(self._run.id)

    def watcher(self, attempt: Attempt) -> Watcher:
        def watch(nodes: Mapping[str, Awaited], trouble: str | None) -> None:
            self._run.directory.require_not_cancelled(attempt.number)
            attempt.display.watch(nodes, trouble)

        return watch

    def training_rows(self, attempt: Attempt) -> Nodes:
        """For fitting the preprocessor."""
        self._run.require_same_split()
        context = dataclasses.replace(self._context(attempt), side=Side.TRAINING)
        return Totals(self._client, self._run.datasets, self._secure, context)

    def labels(self, attempt: Attempt) -> Labels:
        run = self._run
        run.require_same_split()
        context = dataclasses.replace(self._context(attempt), attached=self._offers(run.sent_once))
        clear, secure = (Totals(self._client, run.datasets, choice, context) for choice in (False, None))
        return agreed_labels(clear, secure if secure.pools_counts and not run.settings.dp else None)

    def training(self, attempt: Attempt, round: int, datasets: Sequence[NodeDataset], aux: Path | None) -> Call:
        run, secure = self._run, self._run.settings.secure
        run.require_same_split()
        keep = run.rounds_to_keep()
        assignments = {one.node: run.assignment(one, run.state_of(one.node), keep) for one in datasets}
        secrecy = None
        if secure:
            weighted = run.settings.aggregator == Mean()
            threshold = checked_threshold(secure, len(assignments), run.settings.has_quorum)
            secrecy = Secrecy(tuple(sorted(assignments)), threshold, weighted)
        request = Request(
            Ticket(run.name, round, TRAIN_STEP), attempt.number, run.settings.command, run.setup, assignments, secrecy
        )
        attached = self._model(round - 1) + self._offers({"aux": aux} if aux else {})
        return Call(request, list(assignments), attached, run.directory.spool, _reply_limit(attached))

    def asker(self, attempt: Attempt) -> Ask:
        """For the stages of a secure round."""
        return partial(self._ask, watcher=self.watcher(attempt))

    def gradients(self, attempt: Attempt, round: int) -> dict[str, Weights]:
        run = self._run
        if run.settings.secure:
            raise ConfigError("gradients() gives each node's own, which secure aggregation hides.")
        run.require_same_split()
        context = self._with_model(attempt, round, {})
        totals = Totals(self._client, run.datasets, False, context)
        answers, expected = totals.answers(Gradients(round), _reply_limit(context.attached)), run.zero_gradients(round)
        return {node: checked(node, "gradients", answer.tree(), expected) for node, answer in answers.items()}

    def evaluation(
        self,
        attempt: Attempt,
        names: Sequence[str],
        on: Sequence[NodeDataset] | None,
        round: int,
        positive: Label | None,
    ) -> Evaluation:
        """Of the weights after `round`: on every row of `on`, or else on the held-out rows."""
        run = self._run
        require_local_layers(run, [one.node for one in on or run.datasets], round, "Evaluate on the others")
        self._measured_on |= {one.node: one for one in on or ()}
        context = self._with_model(attempt, round, {})
        if on is None:
            run.require_same_split()
            context = dataclasses.replace(context, side=Side.HELD_OUT)
        nodes, clear = (Totals(self._client, on or run.datasets, choice, context) for choice in (self._secure, False))
        return evaluation.evaluate(
            nodes, None if self._secure else clear, names, run.setup.labels or Labels(), positive, own=self._own_metrics
        )

    def validation(
        self, attempt: Attempt, round: int, present: Sequence[str], fresh: Mapping[str, int]
    ) -> tuple[Evaluation, Sequence[str], Mapping[str, str]]:
        """The metrics of the round in progress, the nodes that they are of, and why any other was left out.

        `fresh` names the new states in it.
        """
        run, settings = self._run, self._run.settings
        if run.local:  # A node that has yet to train has no model of its own.
            present = [node for node in present if node in fresh or run.state_of(node)]
        context = dataclasses.replace(
            self._with_model(attempt, round, fresh), side=Side.HELD_OUT, wait=settings.validation_wait
        )
        reasons: dict[str, str] = {}
        while True:
            datasets = [one for one in run.datasets if one.node in present]
            # A round that went on without some nodes must not fail because those that are left cannot be measured.
            excused = (PolicyError,) if len(datasets) < len(run.datasets) else ()
            try:
                with suppress(*excused):
                    if not (excused and settings.secure and not can_be_secure(datasets)):
                        nodes = Totals(self._client, datasets, self._secure, context)
                        labels = run.setup.labels or Labels()
                        return (
                            evaluation.evaluate(
                                nodes,
                                None,
                                settings.validated,
                                labels,
                                settings.positive,
                                own=self._own_metrics,
                                with_plot=False,
                            ),
                            present,
                            reasons,
                        )
                return Evaluation(dict.fromkeys(settings.validated, float("nan")), {}, {}), present, reasons
            except NodesMissing as missing:
                present, reasons = missing.answered, reasons | missing.reasons

    def withdraw(self, kept: set[Path]) -> None:
        """Forget the files of rounds that are gone or about to be written anew."""
        with self._lock:
            kept = kept | set(self._run.sent_once.values())
            self._offered = {path: offer for path, offer in self._offered.items() if path in kept}

    def _ask(self, call: Call, wait: WaitPolicy, watcher: Watcher) -> Answers:
        return self.channel.ask(call, wait, watcher)

    @cached_property
    def _own_metrics(self) -> set[object]:
        return literals.quoted_in(self._run.setup.source, "metrics")

    @property
    def _secure(self) -> bool | None:
        return True if self._run.settings.secure else None

    def _context(self, attempt: Attempt) -> Context:
        run = self._run
        return Context(
            run=run.name,
            attempt=attempt.number,
            setup=run.setup,
            wait=run.settings.wait_for_all,
            watcher=self.watcher(attempt),
            traffic=attempt.traffic,
        )

    def _with_model(self, attempt: Attempt, round: int, fresh: Mapping[str, int]) -> Context:
        run, keep = self._run, self._run.rounds_to_keep()

        def assignment(dataset: NodeDataset) -> Assignment:
            return run.assignment(dataset, fresh.get(dataset.node) or run.state_of(dataset.node, round), keep)

        return dataclasses.replace(
            self._context(attempt), round=round, assignment=assignment, attached=self._model(round)
        )

    def _model(self, round: int) -> list[Outgoing]:
        return self._offers({**self._run.sent_once, "weights": self._run.directory.file(round)})

    def _offers(self, paths: Mapping[str, Path]) -> list[Outgoing]:
        with self._lock:
            for label, path in paths.items():
                if path not in self._offered:
                    self._offered[path] = Outgoing(label, self._run.directory.whole(path), shared=True)
                    if self._resumed_at and label in self._run.sent_once:
                        self._offered[path].assume_sent(*(one.node for one in self._run.datasets))
            return [self._offered[path] for path in paths.values()]


def cancel(client: Client, directory: RunDirectory) -> list[str]:
    """Stop the run in `directory`, here and on its nodes. Returns those that will hear of it when they are back."""
    manifest, now = directory.manifest(), directory.mark_cancelled()
    nodes = [one.node for one in manifest.cohort if client.membership.member(one.node)]
    answers = client.ask(Cancel(manifest.names[-1], now), nodes, WaitPolicy(0, _CANCEL_SECONDS))
    return [node for node in nodes if node not in answers]


def _reply_limit(attached: Sequence[Outgoing]) -> int:
    return 4 * sum(offer.parcel.size for offer in attached) + _SLACK
