"""Running a step in a worker, behind the gate."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO, TypeVar

import numpy as np

from fedmq.shared.algorithms import running
from fedmq.shared.algorithms.running import Outcome
from fedmq.shared.algorithms.step import Step
from fedmq.shared.errors import BY_SITE, DataError, PolicyError, require
from fedmq.shared.privacy import pooled_errors
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.privacy.secure_sum import exact
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Compute, Computed, Finished, WorkerJob
from fedmq.shared.serde.tensors import Array

Files = Mapping[str, BinaryIO]
_Input = TypeVar("_Input")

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

    def new_gate(totals: Sequence[Array]) -> Gate:
        return Gate(
            thresholds,
            pooled=np.concatenate([np.zeros(0, np.int64), *totals]),
            secret=pooling.secret,
            leads=pooling.leads,
            exact_times=exact_times,
            may_boost=job.may_boost,
        )

    def run(rows: _Input, gate: Gate) -> Outcome:
        gate.require_selection(job.selection, command.side)  # In the clear, the consumer has done this.
        check(rows, gate)
        return running.run(step, rows, gate)

    trips = bundle.read(files["pooled"])
    if no_rows is not None and not thresholds.local:
        outcome = _pooling_errors(run, rows, no_rows, new_gate, trips, always=job.require_secure)
    else:
        outcome = run(rows, new_gate(trips))
    bundle.write(files["result"], (outcome.sums, outcome.declared, outcome.in_doubt))
    return Finished(Computed(0))


def _pooling_errors(
    run: Callable[[_Input, Gate], Outcome],
    rows: _Input,
    no_rows: _Input,
    new_gate: Callable[[Sequence[Array]], Gate],
    trips: Sequence[Array],
    always: bool,
) -> Outcome:
    """A node owns up to an error only if it could have met that in the clear. Any other goes among its counts.

    It then goes on as if it had no rows, and so sends what every node does. On the next trip all of them raise the
    error, unless the counts that came before it are refused. `trips` has the totals of each trip so far.
    """
    totals = [trip[: -pooled_errors.WORDS] for trip in trips]
    reported = pooled_errors.error_in(trips[-1][-pooled_errors.WORDS :]) if trips else None
    if reported:
        with suppress(DataError):  # It could come from the lack of that node's rows.
            run(no_rows, new_gate(totals))
        raise reported
    gate, hidden = new_gate(totals), None
    try:
        outcome = run(rows, gate)
        if outcome.sums and not outcome.in_doubt:
            exact.require_in_range(outcome.sums)
    except Exception as error:
        if gate.passes_alone and not always:
            raise
        # This raises what does not depend on the rows, such as a refusal of the totals.
        stand_in, hidden = run(no_rows, new_gate(totals)), error
        declared = np.concatenate([gate.declared, stand_in.declared[gate.declared.size :]])
        outcome = Outcome(stand_in.sums, declared, in_doubt=True)
    return replace(outcome, declared=np.concatenate([outcome.declared, pooled_errors.as_words(hidden)]))
