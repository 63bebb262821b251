"""Running a step in a worker, behind the gate."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import BinaryIO, TypeVar

from fedmq.shared.algorithms import running
from fedmq.shared.algorithms.step import Step
from fedmq.shared.errors import BY_SITE, PolicyError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Compute, Computed, Finished, WorkerJob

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
    step: Step[_Input], rows: _Input, job: WorkerJob, files: Files, check: Callable[[Gate], None] = lambda _: None
) -> Finished:
    """In the clear the result is the sums. In a secure sum it is all that the consumer needs to mask them.

    `check` puts to the gate what holds for any step on these rows.
    """
    command, preparation, thresholds = job.request.command, job.assignment.preparation, job.thresholds
    assert isinstance(command, Compute)
    exact_times = bool(preparation.study and preparation.study.exact_times)
    if not job.pooling:
        check(gate := Gate(thresholds, exact_times=exact_times))
        bundle.write(files["result"], running.run(step, rows, gate).sums)
        return Finished(Computed(0))
    if step.by_site or preparation.by_site:  # Such a total could be one site's own sums, so no other site hides them.
        if job.require_secure:
            raise PolicyError(BY_SITE)
        thresholds = replace(thresholds, local=True)
    gate = Gate(
        thresholds,
        pooled=bundle.read(files["pooled"]),
        secret=job.pooling.secret,
        leads=job.pooling.leads,
        exact_times=exact_times,
        may_boost=job.may_boost,
    )
    gate.require_selection(job.selection, command.side)  # In the clear, the consumer has done this.
    check(gate)
    outcome = running.run(step, rows, gate)
    bundle.write(files["result"], (outcome.sums, outcome.declared, outcome.in_doubt))
    return Finished(Computed(0))
