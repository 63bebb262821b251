"""One round, from the last committed state to the next. All of a state is on disk, so a round can be redone."""

import math
import time
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from fedmq.researcher.client.channel import Answer, Traffic
from fedmq.researcher.client.dispatch import Call
from fedmq.researcher.training import spending
from fedmq.researcher.training.aggregation import Aggregate, Part, Stale, distance, moved, restored, weighed
from fedmq.researcher.training.aggregators import Update
from fedmq.researcher.training.aux import Aux
from fedmq.researcher.training.calls import Attempt, RunCalls
from fedmq.researcher.training.reports import Record, Report
from fedmq.researcher.training.run import Run
from fedmq.researcher.training.secure_training import SecureTraining
from fedmq.shared.algorithms.evaluation import Evaluation
from fedmq.shared.errors import RoundError
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Computed
from fedmq.shared.serde.tensors import Array, Blocks
from fedmq.shared.text import listed
from fedmq.shared.weights import OneAtATime, Weights

if TYPE_CHECKING:
    from fedmq.researcher.training.server import Server


@dataclass(frozen=True)
class _Trained:
    """What the counted nodes gave. Under secure aggregation there is one part for all, and no node's own figures.

    `reasons` says why each other node was not counted. Those that have `failed` are no longer at work.
    """

    rows: Mapping[str, int]
    revisions: Mapping[str, int]
    loss: float
    parts: Sequence[Part]
    reasons: Mapping[str, str]
    failed: Collection[str] = ()
    losses: Mapping[str, float] = field(default_factory=dict)
    weights: Mapping[str, float] = field(default_factory=dict)
    norms: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Update:
    """One node's answer, once it has been checked. `norm` is that of its change."""

    result: Computed
    arrays: Mapping[str, Array]
    aux: object
    norm: float


class Rounds:
    def __init__(self, run: Run, calls: RunCalls, aux: Aux, server: "Server | None") -> None:
        self._run, self._calls, self._aux, self._server = run, calls, aux, server

    def next(self, attempt: Attempt) -> Report:
        run, started, attempt = self._run, time.monotonic(), replace(attempt, traffic=Traffic())
        number = run.done + 1
        spending.require_rounds_left(run.settings.dp, run.manifest, run.done)
        self._trim()
        asked, current = self._asked(number), run.arrays(number - 1)
        with attempt.traffic.of(self._calls.channel):
            trained = (self._in_secret if run.settings.secure else self._in_clear)(attempt, asked, current)
        run.require_same_data(trained.revisions)
        self._write_weights(number, trained.parts, current)
        counted = {node: asked.get(node, number) for node in trained.rows}  # A node may have left since its sum.
        unanswered = {node: round for node, round in asked.items() if node not in counted}
        still_open = run.settings.schedule.carried_over(
            {node: round for node, round in unanswered.items() if node not in trained.failed}
        )
        missing = tuple(node for node in unanswered if node not in still_open)
        measured, validated, unmeasured = self._validate(attempt, counted, missing)
        reasons = {node: trained.reasons[node] for node in missing}
        reasons |= {node: f"not validated: {reason}" for node, reason in unmeasured.items()}
        report = Report(
            round=number,
            loss=trained.loss,
            metrics=measured.overall,
            nodes=tuple(counted),
            missing=missing,
            seconds=time.monotonic() - started,
            bytes_up=attempt.traffic.sent,
            bytes_down=attempt.traffic.received,
            node_losses=trained.losses,
            update_norms=trained.norms,
            reasons=reasons,
        )
        record = Record(
            report,
            rows=trained.rows,
            asked=counted,
            open=still_open,
            revisions=trained.revisions,
            validated=validated,
            weights=trained.weights,
            intervals=measured.intervals,
        )
        run.directory.commit(record)
        self._trim()
        return report

    def _validate(
        self, attempt: Attempt, counted: Mapping[str, int], missing: Sequence[str]
    ) -> tuple[Evaluation, list[str] | None, Mapping[str, str]]:
        """The metrics, the nodes if all of them were measured, and why any that was asked was not."""
        run, everyone = self._run, [one.node for one in self._run.datasets]
        if not run.settings.validated:
            return Evaluation({}, {}, {}), [], {}
        present = [node for node in everyone if node not in missing]
        evaluation, measured, reasons = self._calls.validation(attempt, run.done + 1, present, fresh=counted)
        absent = [node for node in everyone if node not in measured]
        if absent and run.settings.keep_best:
            warnings.warn(
                f"A round was validated without {listed(absent)}. keep_best prefers any that had all nodes.",
                stacklevel=2,
            )
        return evaluation, None if absent else everyone, reasons

    def _open(self) -> Mapping[str, int]:
        return self._run.directory.records[-1].open if self._run.done else {}

    def _asked(self, number: int) -> dict[str, int]:
        """The nodes of this round, each with the round in which it was or will be given its work."""
        settings = self._run.settings
        nodes = settings.schedule.asks([one.node for one in self._run.datasets], number, settings.seed)
        return {node: self._open().get(node, number) for node in nodes}

    def _new_calls(self, attempt: Attempt, asked: Mapping[str, int]) -> list[Call]:
        """For the nodes that are not at work already."""
        working, calls = self._calls.channel.open_calls, []
        for round in sorted({round for node, round in asked.items() if node not in working}):
            datasets = [one for one in self._run.datasets if asked.get(one.node) == round and one.node not in working]
            calls.append(self._calls.training(attempt, round, datasets, self._aux.outgoing(round)))
        return calls

    def _in_clear(self, attempt: Attempt, asked: Mapping[str, int], current: Weights) -> _Trained:
        run, number = self._run, self._run.done + 1
        starts = {round: run.arrays(round - 1) for round in set(asked.values()) - {number}} | {number: current}
        checked: dict[str, _Update] = {}
        trainable = run.layout.arrays_of(run.trainable)

        def check(answer: Answer) -> None:
            result, tree = _sound(answer, bool(run.settings.dp)), answer.tree()
            own = restored(answer.node, tree, starts[answer.round], run.layout)
            self._aux.check(answer.node, tree.get("aux"))
            norm = distance(own, starts[answer.round], trainable)
            checked[answer.node] = _Update(result, own, tree.get("aux"), norm)

        calls, watcher = self._new_calls(attempt, asked), self._calls.watcher(attempt)
        answers = run.settings.schedule.collect(self._calls.channel, calls, watcher, check)
        results = {node: checked[node].result for node in answers}
        arrays = {node: checked[node].arrays for node in answers}
        self._aux.accept(number, {node: checked[node].aux for node in answers})
        rows = {node: result.rows for node, result in results.items()}
        updates = [Update(node, rows[node], run.layout.view(arrays[node]), results[node].steps) for node in answers]
        counts = dict(zip(answers, weighed(run.settings.aggregator, updates), strict=True))
        parts = []
        for node, answer in answers.items():
            age = number - answer.round
            stale = Stale(starts[answer.round], 1 / math.sqrt(1 + age)) if age else None
            parts.append(Part(arrays[node], counts[node], stale))
        losses = {node: result.loss for node, result in results.items() if not math.isnan(result.loss)}
        loss = sum(losses[n] * rows[n] for n in losses) / sum(rows[n] for n in losses) if losses else math.nan
        revisions = {node: result.revision for node, result in results.items()}
        norms = {node: checked[node].norm for node in answers}
        return _Trained(
            rows, revisions, loss, parts, answers.reasons, answers.failed, losses, self._on_lasting_scale(counts), norms
        )

    def _on_lasting_scale(self, counts: Mapping[str, float]) -> dict[str, float]:
        """An aggregator weighs on any scale, so its weights are put on that of the earlier rounds."""
        records = {node: self._run.directory.last_counted(node) for node in counts}
        before = {node: record.weights[node] for node, record in records.items() if record and node in record.weights}
        then, now = sum(before.values()), sum(counts[node] for node in before)
        return {node: count * (then / now if then and now else 1) for node, count in counts.items()}

    def _in_secret(self, attempt: Attempt, asked: Mapping[str, int], current: Weights) -> _Trained:
        datasets = [one for one in self._run.datasets if one.node in asked]
        total = SecureTraining(self._run, self._calls, attempt, self._aux).total(datasets)
        self._aux.accept_total(self._run.done + 1, total)
        mean = OneAtATime(current, lambda name: moved(current[name], total.sums[f"weights/{name}"]))
        known = total.sums["loss weight"][0]
        loss = float(total.sums["loss"][0] / known) if known else math.nan
        return _Trained(
            total.rows, {node: total.revisions[node] for node in total.rows}, loss, [Part(mean, 1.0)], total.reasons
        )

    def _write_weights(self, number: int, parts: Sequence[Part], current: Weights) -> None:
        run, layout = self._run, self._run.layout
        aggregate = Aggregate(run.settings.aggregator, parts, current, run.trainable, layout)
        new: dict[str, Blocks | Array] = dict(aggregate.weights())
        if self._server:
            gradients = layout.unpacked(aggregate.pseudo_gradients())
            new.update(layout.packed(self._server.step(layout.unpacked(current), gradients)))
        bundle.save(run.directory.file(number), new)

    def _trim(self) -> None:
        run, file = self._run, self._run.directory.file
        with run.lock:
            wanted = {file(run.done + 1, "collected")}
            for round in run.rounds_to_keep():
                wanted |= {file(round), file(round, "server"), *self._aux.files(round)}
            for round in {run.done + 1, *self._open().values()}:
                wanted |= {file(round - 1), file(round, "aux")}
            wanted |= set(run.directory.secure_records(run.done + 1))
            self._calls.withdraw(wanted)
            run.directory.keep_only(wanted)


def _sound(answer: Answer, may_withhold_loss: bool) -> Computed:
    result = answer.expect(Computed)
    if (
        not result.rows
        or not result.steps
        or not (math.isfinite(result.loss) or (may_withhold_loss and math.isnan(result.loss)))
    ):
        raise RoundError("It reports no rows, no steps, or a loss that is NaN or infinite.", node=answer.node)
    return result
