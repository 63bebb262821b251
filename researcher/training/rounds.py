"""One round, from its request to its commit. All that it needs is in the run directory, so it can always be redone."""

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedmq.researcher.client.collection import WaitPolicy
from fedmq.researcher.client.inbox import Answer, Question
from fedmq.researcher.training.aggregation import Aggregate, Stale, moved, restored
from fedmq.researcher.training.aggregators import Update
from fedmq.researcher.training.calls import SILENT, Requests
from fedmq.researcher.training.reports import Report
from fedmq.researcher.training.run import Run
from fedmq.researcher.training.run_directory import Record
from fedmq.researcher.training.scaffold import SummedVariates, Variates
from fedmq.researcher.training.schedules import Buffered
from fedmq.shared import weights
from fedmq.shared.errors import BudgetExceededError, RoundError
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Computed
from fedmq.shared.text import listed
from fedmq.shared.weights import OneAtATime, Weights


@dataclass(frozen=True)
class _Trained:
    """What the counted nodes gave. Under secure aggregation there is one update for all, and no node's own loss."""

    rows: Mapping[str, int]
    revisions: Mapping[str, int]
    loss: float
    losses: Mapping[str, float]
    updates: list[Update]
    stale: Mapping[str, Stale]


class Rounds:
    def __init__(self, run: Run, requests: Requests, scaffold: bool) -> None:
        self._run, self._requests = run, requests
        self._variates = (SummedVariates if run.settings.secure else Variates)(run) if scaffold else None

    def next(self) -> Report:
        run, started, traffic = self._run, time.monotonic(), self._requests.traffic()
        number, dp = run.done + 1, run.settings.dp
        if dp and dp.rounds and number > dp.rounds:
            raise BudgetExceededError(f"{dp} is spent after its {dp.rounds} rounds, and nothing of it is left.")
        self._trim()
        asked, current = self._asked(number), run.weights(number - 1)
        trained = (self._in_secret if run.settings.secure else self._in_clear)(number, asked, current)
        self._write_weights(number, trained, current)
        unanswered = {node: round for node, round in asked.items() if node not in trained.rows}
        still_open, missing = (
            (unanswered, ()) if isinstance(run.settings.schedule, Buffered) else ({}, tuple(unanswered))
        )
        metrics, validated = self._validate(number, list(trained.rows), missing)
        sent, received = (now - before for now, before in zip(self._requests.traffic(), traffic, strict=True))
        seconds, nodes = time.monotonic() - started, tuple(trained.rows)
        report = Report(number, trained.loss, metrics, nodes, missing, seconds, sent, received, trained.losses)
        self._notice_updates(trained.revisions)
        counted = {node: asked[node] for node in nodes}
        run.directory.commit(Record(report, trained.rows, counted, still_open, trained.revisions, validated))
        self._trim()
        return report

    def _validate(
        self, number: int, fresh: list[str], missing: Sequence[str]
    ) -> tuple[Mapping[str, float], list[str] | None]:
        if not (names := self._run.settings.validated):
            return {}, []
        present = [entry for entry in self._run.entries if entry.node not in missing]
        result = self._requests.evaluation(names, present, number, held_out=True, fresh=fresh)
        absent = sorted([*missing, *(node for node, why in result.missing.items() if why == SILENT)])
        if absent and self._run.settings.keep_best:
            warnings.warn(
                f"A round was validated without {listed(absent)}. keep_best prefers any that had all nodes.",
                stacklevel=2,
            )
        return result.overall, None if absent else sorted(result.rows)

    def _notice_updates(self, revisions: Mapping[str, int]) -> None:
        for node, revision in revisions.items():
            if (last := self._run.directory.last_counted(node)) and last.revisions[node] != revision:
                warnings.warn(
                    f"{node} has updated its dataset. Round {self._run.done + 1} has the new rows.", stacklevel=2
                )

    def _open(self) -> Mapping[str, int]:
        return self._run.directory.records[-1].open if self._run.done else {}

    def _asked(self, number: int) -> dict[str, int]:
        """The nodes of this round, each with the round in which it was or will be given its work."""
        settings = self._run.settings
        nodes = settings.schedule._asks([entry.node for entry in self._run.entries], number, settings.seed)
        return {node: self._open().get(node, number) for node in nodes}

    def _questions(self, asked: Mapping[str, int]) -> list[Question]:
        working, questions = self._requests.asker().open_questions, []
        for round in sorted({round for node, round in asked.items() if node not in working}):
            entries = [e for e in self._run.entries if asked.get(e.node) == round and e.node not in working]
            aux = self._variates.outgoing(round) if self._variates else None
            questions.append(self._requests.training(round, entries, aux))
        return questions

    def _in_clear(self, number: int, asked: Mapping[str, int], current: Weights) -> _Trained:
        run, schedule, asker = self._run, self._run.settings.schedule, self._requests.asker()
        if isinstance(schedule, Buffered):
            asker.post(self._questions(asked))
            answers = asker.wait(WaitPolicy(schedule.size), self._requests.watch, most=schedule.size)
        else:
            answers = asker.ask(self._questions(asked)[0], schedule._wait, self._requests.watch)
        results = {node: _sound(answer, bool(run.settings.dp)) for node, answer in answers.items()}
        starts = {round: run.weights(round - 1) for round in set(asked.values()) - {number}} | {number: current}
        updates, stale = [], {}
        for node, answer in answers.items():
            tree = answer.tree()
            updates.append(Update(node, results[node].rows, restored(node, tree, starts[answer.round])))
            if isinstance(self._variates, Variates):
                self._variates.accept(node, number, tree.get("aux"))
            if age := number - answer.round:
                stale[node] = Stale(starts[answer.round], 1 / math.sqrt(1 + age))
        rows, revisions = (
            {node: vars(result)[key] for node, result in results.items()} for key in ("rows", "revision")
        )
        losses = {node: result.loss for node, result in results.items() if not math.isnan(result.loss)}
        loss = sum(losses[n] * rows[n] for n in losses) / sum(rows[n] for n in losses) if losses else math.nan
        return _Trained(rows, revisions, loss, losses, updates, stale)

    def _in_secret(self, number: int, asked: Mapping[str, int], current: Weights) -> _Trained:
        total = self._requests.secure_training(*self._questions(asked))
        if isinstance(self._variates, SummedVariates):
            self._variates.accept(number, total)
        mean = OneAtATime(current, lambda name: moved(current[name], total.sums[f"weights/{name}"]))
        known = total.sums["loss weight"][0]
        loss = float(total.sums["loss"][0] / known) if known else math.nan
        return _Trained(
            total.rows, {node: total.revisions[node] for node in total.rows}, loss, {}, [Update("", 1, mean)], {}
        )

    def _write_weights(self, number: int, trained: _Trained, current: Weights) -> None:
        run = self._run
        aggregate = Aggregate(run.settings.aggregator, trained.updates, current, run.trainable, trained.stale)
        new: dict[str, Any] = aggregate.weights()
        if run.settings.server_optimizer:
            new |= self._server_step(number, current, aggregate.pseudo_gradients())
        bundle.save(run.directory.file(number), new)

    def _server_step(self, number: int, current: Weights, gradients: Weights) -> Weights:
        """Only trainable parameters move this way. Statistics and counters are the plain aggregate."""
        optimizer, directory = self._run.settings.server_optimizer, self._run.directory
        untouched = optimizer.save_state()  # The object is the user's, and may serve another experiment too.
        try:
            if number > 1:
                optimizer.set_state(bundle.load(directory.file(number - 1, "server")))
            optimizer.start_round()
            wide = {name: current[name].astype(gradient.dtype, copy=False) for name, gradient in gradients.items()}
            with np.errstate(all="ignore"):
                updates = optimizer.step(gradients, wide)
                new = {
                    name: np.asarray(wide[name] + update).astype(current[name].dtype)
                    for name, update in updates.items()
                }
            if name := weights.poisoned(new, current):
                raise RoundError(f"The server optimizer made {name} NaN or infinite. Lower its rate.")
            bundle.save(directory.file(number, "server"), optimizer.save_state())
        finally:
            optimizer.set_state(untouched)
        return new

    def _trim(self) -> None:
        run, file = self._run, self._run.directory.file
        wanted: set[Path] = {file(run.done), file(run.done, "server"), file(run.best() or run.done)}
        for round in {run.done + 1, *self._open().values()}:
            wanted |= {file(round - 1), file(round, "aux")}
        wanted |= set(file(0).parent.glob(f"{run.done + 1}.secure-*"))
        self._requests.withdraw(wanted)
        run.directory.keep_only(wanted | (self._variates.files() if self._variates else set()))


def _sound(answer: Answer, may_withhold_loss: bool) -> Computed:
    result = answer.expect(Computed)
    if not result.rows or not (math.isfinite(result.loss) or (may_withhold_loss and math.isnan(result.loss))):
        raise RoundError("It reports no rows, or a loss that is NaN or infinite.", node=answer.node)
    return result
