"""Running a step in a worker, behind the gate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import BinaryIO, TypeVar

import numpy as np

from fedmq.shared.algorithms import running
from fedmq.shared.algorithms.step import Step
from fedmq.shared.errors import BY_SITE, PolicyError, require
from fedmq.shared.privacy import pooled_errors
from fedmq.shared.privacy.gate import Gate, Outcome
from fedmq.shared.privacy.secure_sum import exact
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Compute, Computed, Finished, WorkerJob
from fedmq.shared.serde.tensors import Array

Files = Mapping[str, BinaryIO]
_Input = TypeVar("_Input")
_Gate = TypeVar("_Gate", bound=Gate)

running.known_steps()  # once, in the fork server


def arguments_in(files: Files) -> object:
    require("arguments" in files, "A step has come without its arguments.")
    return bundle.read(files["arguments"], allow_torch=False)


def built_in(kind: type[Step[_Input]], job: WorkerJob, files: Files) -> Step[_Input]:
    """The job's step, which must be of the `kind` that this worker runs."""
    assert isinstance(job.request.command, Compute)
    return running.rebuilt(kind, job.request.command.step, arguments_in(files))


def run_step(
    step: Step[_Input],
    rows: _Input,
    job: WorkerJob,
    files: Files,
    check: Callable[[_Input, Gate], None] = lambda rows, gate: None,
    no_rows: _Input | None = None,
) -> Finished:
    """In the clear the result is the sums. In a secure sum it is all that the consumer needs to mask them.

    `check` puts to the gate what holds for any step on these rows. With `no_rows` to stand in for them, an error in a
    secure sum need not name this node.
    """
    command, preparation = job.request.command, job.assignment.preparation
    thresholds, pooling = job.thresholds, job.pooling
    assert isinstance(command, Compute)
    exact_times = bool(preparation.study and preparation.study.exact_times)
    if not pooling:
        check(rows, gate := Gate(thresholds, exact_times=exact_times))
        bundle.write(files["result"], running.run(step, rows, gate).sums)
        return Finished(Computed(0))
    if step.by_site or preparation.by_site:  # Such a total could be one site's own sums, so no other site hides them.
        if job.require_secure:
            raise PolicyError(BY_SITE)
        thresholds = replace(thresholds, local=True)

    def new_gate(kind: type[_Gate], totals: Sequence[Array]) -> _Gate:
        return kind(
            thresholds,
            pooled=np.concatenate([np.zeros(0, np.int64), *totals]),
            secret=pooling.secret,
            leads=pooling.leads,
            exact_times=exact_times,
            may_boost=job.may_boost,
        )

    selection, selection_passed = job.request.selection(job.assignment), False

    def run(rows: _Input, gate: Gate) -> Outcome:
        nonlocal selection_passed
        gate.require_selection(job.selection, selection)  # In the clear, the consumer has done this.
        selection_passed = not gate.in_doubt
        check(rows, gate)
        outcome = running.run(step, rows, gate)
        if outcome.sums and not outcome.in_doubt:
            exact.require_in_range(outcome.sums)
        return outcome

    trips = bundle.read(files["pooled"])
    if no_rows is None or thresholds.local:
        outcome = run(rows, new_gate(Gate, trips))
    else:
        outcome = pooled_errors.run(
            on_own_rows=partial(run, rows),
            on_no_rows=partial(run, no_rows),
            new_gate=partial(new_gate, pooled_errors.MarkingGate),
            trips=trips,
            always=job.require_secure,
        )
    bundle.write(files["result"], (outcome.sums, outcome.declared, outcome.in_doubt, selection_passed))
    return Finished(Computed(0))
