"""The questions that a run puts to its nodes, and their answers as plain values."""

import math
import secrets
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedmq.broker.parcels import Outgoing
from fedmq.researcher import summing
from fedmq.researcher.client.collection import Awaited, WaitPolicy
from fedmq.researcher.client.inbox import Answer, Asker, Question
from fedmq.researcher.cohort import Entry
from fedmq.researcher.display.progress import Notices
from fedmq.researcher.federation import Federation
from fedmq.researcher.training.aggregation import checked
from fedmq.researcher.training.aggregators import Mean
from fedmq.researcher.training.reports import Evaluation
from fedmq.researcher.training.run import Run, merged_labels
from fedmq.researcher.training.run_directory import RunDirectory
from fedmq.researcher.training.schedules import Buffered
from fedmq.researcher.training.secure_rounds import SecureSum, TooFewNodes, Total
from fedmq.shared import metrics
from fedmq.shared.errors import ConfigError, PolicyError, ProtocolError, RoundError
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import (
    Cancel,
    Command,
    Computed,
    Evaluate,
    Gradients,
    Inspect,
    Labels,
    Request,
    Secrecy,
    Statistic,
    Ticket,
    Train,
    Withheld,
)
from fedmq.shared.text import listed, visible
from fedmq.shared.weights import Weights

_SLACK = 256 << 20  # bytes that a reply may have beyond a few times the model
_CANCEL_SECONDS = 5
_GRACE_SECONDS = 10  # for which a validation waits for more nodes than its quorum
SILENT = "It did not answer in time."


class Requests:
    def __init__(self, federation: Federation, run: Run) -> None:
        self._federation, self._run = federation, run
        self._offered: dict[Path, Outgoing] = {}
        self._attempt = 0
        self._resumed_at = run.done
        self.display = Notices()
        # A later round ends a node's work on an earlier one, so a Buffered run asks everything else under another id.
        self._buffered = isinstance(run.settings.schedule, Buffered)

    def begin(self, display: Notices, new_attempt: bool) -> None:
        """In a new attempt, what failed on a node is tried again, and an earlier cancellation no longer holds."""
        self.display = display
        if new_attempt:
            self._attempt = time.time_ns()
            if not self._run.directory.temporary:
                self._federation._host(self._run.id, self._run.directory.path)

    def asker(self, training: bool = True) -> Asker:
        return self._federation._asker_of(self._id(training))

    def traffic(self) -> tuple[int, int]:
        couriers = {self.asker(training).courier for training in (True, False)}
        return sum(c.sent_bytes for c in couriers), sum(c.received_bytes for c in couriers)

    def watch(self, nodes: Mapping[str, Awaited], trouble: str | None) -> None:
        self._run.directory.require_not_cancelled(self._attempt)
        self.display.watch(nodes, trouble)

    def labels(self) -> Labels:
        question = self._question(Inspect(), 0, "inspect", self._run.entries, {})
        answers = self._ask(question, self._thorough)
        return merged_labels({node: answer.expect(Labels) for node, answer in answers.items()})

    def statistic(self, statistic: Statistic) -> Mapping[str, Any]:
        """Of the training rows."""
        question = self._question(statistic, 0, f"sums-{secrets.token_hex(8)}", self._run.entries, {})
        return summing.sums_of(self._ask, self._federation._membership, question, self._thorough)

    def training(self, round: int, entries: Sequence[Entry], aux: Path | None) -> Question:
        paths = {"weights": self._run.directory.file(round - 1)} | ({"aux": aux} if aux else {})
        return self._question(self._run.settings.command, round, "train", entries, paths)

    def secure_training(self, question: Question) -> Total:
        """A round keeps the cohort that it was first asked with, whoever has joined or left since."""
        run, request = self._run, question.request

        def record(stage: str) -> Path:
            return run.directory.file(request.ticket.round, f"secure-{stage}")

        # A simulation that is run again has new nodes, which know nothing of what the earlier ones offered.
        federation = self._federation._membership.roster.federation
        if not record("cohort").exists() or bundle.load(record("cohort"))[0] != federation:
            for path in list(record("*").parent.glob(record("*").name)):
                path.unlink()
            bundle.save(record("cohort"), (federation, vars(request.secrecy)))
        secrecy = Secrecy(**bundle.load(record("cohort"))[1])
        assert request.secrecy
        other_threshold = request.secrecy != secrecy and request.secrecy.cohort == secrecy.cohort
        if other_threshold and not record("offers").exists():
            secrecy = request.secrecy  # An owner may have refused the threshold that the round was first asked with.
            bundle.save(record("cohort"), (federation, vars(secrecy)))
        nodes = [node for node in question.nodes if node in secrecy.cohort]
        if len(nodes) < secrecy.threshold:
            raise RoundError(
                f"Round {request.ticket.round} was begun with {listed(secrecy.cohort)}, and a secure round keeps its "
                "nodes. Finish it with them, or start a new run with `weights=experiment.model()`."
            )
        question = replace(question, request=replace(request, secrecy=secrecy), nodes=nodes)
        summation = SecureSum(self._ask, self._federation._membership, run.settings.wait, record)
        return summation.run(question, narrow=bool(run.settings.compression))

    def gradients(self) -> dict[str, Weights]:
        run = self._run
        if run.settings.secure:
            raise ConfigError("gradients() gives each node's own, which secure aggregation hides.")
        paths = {"weights": run.directory.file(run.done)}
        question = self._question(Gradients(), run.done + 1, f"gradients-{secrets.token_hex(8)}", run.entries, paths)
        answers = self._ask(question, self._thorough)
        expected = run.zero_gradients()
        return {node: checked(node, "gradients", answer.tree(), expected) for node, answer in answers.items()}

    def evaluation(
        self, names: tuple[str, ...], entries: Sequence[Entry], round: int, held_out: bool, fresh: Sequence[str] = ()
    ) -> Evaluation:
        """Of the weights after `round`. That may be the one in progress, in which the nodes in `fresh` have trained."""
        path = self._run.directory.file(round)
        # A restarted round asks the same question if it has the same weights. A user's own call always asks anew.
        token = self._offer("weights", path).parcel.fingerprint[:16]
        token = token if fresh and not self._run.settings.secure else secrets.token_hex(8)
        command, step = Evaluate(names, held_out, round), f"evaluate-{token}"
        question = self._question(command, self._run.done + 1, step, entries, {"weights": path}, round, fresh)
        wait = self._for_validation if fresh else self._thorough
        # A round that went on without some nodes must not fail because those that are left cannot be measured.
        unmeasured = Evaluation(dict.fromkeys(names, math.nan), {}, {}, {})
        partial = bool(fresh) and len(entries) < len(self._run.entries)
        if question.request.secrecy:
            try:
                total = SecureSum(self._ask, self._federation._membership, wait).run(question)
            except TooFewNodes:
                if partial:
                    return unmeasured
                raise
            rows, withheld, tallies = total.rows, total.withheld, {"": metrics.from_sums(total.sums)}
        else:
            answers = self._ask(question, wait)
            withheld = {node: a.result.reason for node, a in answers.items() if isinstance(a.result, Withheld)}
            rows = {node: answer.expect(Computed).rows for node, answer in answers.items() if node not in withheld}
            tallies = {node: answers[node].tree() for node in rows}
        if partial and not rows:
            return unmeasured
        for node, reason in withheld.items():
            if not rows:
                raise PolicyError(visible(reason), node=node)
            warnings.warn(f"{node} is left out of the evaluation. {visible(reason)}", stacklevel=3)
        silent = {e.node: SILENT for e in entries if e.node not in (*rows, *withheld)}
        if silent and not fresh:
            warnings.warn(f"{listed(silent)} did not answer in time, and is left out of the evaluation.", stacklevel=3)
        return _evaluation(names, tallies, rows, {node: visible(why) for node, why in {**withheld, **silent}.items()})

    def withdraw(self, kept: set[Path]) -> None:
        """Forget the files of rounds that are gone or about to be written anew."""
        once = {self._run.directory.path / label for label in self._run.sent_once}
        self._offered = {path: offer for path, offer in self._offered.items() if path in kept | once}

    def _ask(self, question: Question, wait: WaitPolicy) -> dict[str, Answer]:
        return self._federation._asker_of(question.request.ticket.run).ask(question, wait, self.watch)

    @property
    def _thorough(self) -> WaitPolicy:
        """Outside a round, a quorum is no reason to leave the slower nodes out. Only a timeout is."""
        wait = self._run.settings.wait
        return wait if wait.timeout else WaitPolicy()

    @property
    def _for_validation(self) -> WaitPolicy:
        wait, schedule = self._run.settings.wait, self._run.settings.schedule
        quorum = schedule.size if isinstance(schedule, Buffered) else wait.quorum
        return wait if wait.timeout else WaitPolicy(quorum, grace=_GRACE_SECONDS)

    def _id(self, training: bool) -> str:
        return self._run.id if training or not self._buffered else aside(self._run.id)

    def _offer(self, label: str, path: Path) -> Outgoing:
        if path not in self._offered:
            self._offered[path] = Outgoing(label, path, shared=True)
            if self._resumed_at and label in self._run.sent_once:
                self._offered[path].assume_sent(*(entry.node for entry in self._run.entries))
        return self._offered[path]

    def _question(
        self,
        command: Command,
        round: int,
        step: str,
        entries: Sequence[Entry],
        paths: Mapping[str, Path],
        as_of: int | None = None,
        fresh: Sequence[str] = (),
    ) -> Question:
        run, training = self._run, isinstance(command, Train)
        if not isinstance(command, Evaluate) or command.held_out:
            run.require_same_split()
        best, assignments = run.best(), {}
        for entry in entries:
            base = round if entry.node in fresh else self._state(entry.node, as_of)
            keep = {self._state(entry.node, None), self._state(entry.node, best)} - {0}
            stateless = self._buffered and not training
            assignments[entry.node] = entry._assignment(0 if stateless else base, tuple(sorted(keep)))
        secure = None if isinstance(command, Inspect) else run.settings.secure
        secrecy = summing.secrecy(secure, list(assignments), training and run.settings.aggregator == Mean())
        ticket = Ticket(self._id(training), round, step)
        request = Request(ticket, self._attempt, command, run.setup, assignments, secrecy)
        once = () if isinstance(command, Statistic) else run.sent_once
        paths = {label: run.directory.path / label for label in once} | dict(paths)
        attached = [self._offer(label, path) for label, path in paths.items()]
        limit = 4 * sum(offer.parcel.size for offer in attached) + _SLACK
        return Question(request, list(assignments), attached, run.directory.spool, limit)

    def _state(self, node: str, until: int | None) -> int:
        """The round that names the node's state: the last in which its update was accepted."""
        record = self._run.directory.last_counted(node, until)
        return record.asked[node] if record else 0


def aside(run: str) -> str:
    return f"{run}-aside"


def cancel(federation: Federation, directory: RunDirectory) -> list[str]:
    """Stop the run in `directory`, here and on its nodes. Returns those that will hear of it when they are back."""
    manifest, now = directory.manifest(), directory.mark_cancelled()
    nodes = [entry["node"] for entry in manifest["cohort"] if federation._membership.member(entry["node"])]
    command = Cancel((manifest["id"], aside(manifest["id"])), now)
    answers = federation._enquire(command, nodes, WaitPolicy(0, _CANCEL_SECONDS))
    return [node for node in nodes if node not in answers]


def _evaluation(
    names: Sequence[str], tallies: Mapping[str, Any], rows: Mapping[str, int], missing: Mapping[str, str]
) -> Evaluation:
    try:
        everyone = metrics.pooled(list(tallies.values()))
        overall = {name: metrics.compute(name, everyone, everyone) for name in names}
        by_node = {n: {name: metrics.compute(name, own, everyone) for name in names} for n, own in tallies.items() if n}
    except (KeyError, ValueError, TypeError, IndexError) as error:
        raise ProtocolError(f"The sums from {listed(rows)} do not fit together: {error!r}.") from error
    return Evaluation(overall, by_node, rows, missing)
