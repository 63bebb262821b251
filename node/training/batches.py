"""The batches of one round, and the count of the steps and the patients behind its update."""

import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmq.node.training.state import State
from fedmq.shared import seeds
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.errors import DataError, PolicyError, RoundError
from fedmq.shared.serde.messages import Train, WorkerJob
from fedmq.shared.serde.tensors import Array

_PROGRESS_EVERY = 0.5  # seconds


@dataclass(frozen=True)
class Batch:
    """`indices` are those of its rows in the plan's dataset, unless the plan's own loader hides them."""

    content: Any  # whatever the plan's dataset or loader gives
    rows: int
    indices: Array | None


Pass = Generator[Batch, None, None]


def index_batches(rows: int, size: int | None, seed: int | None) -> list[Array]:
    """One pass, shuffled if there is a seed. A lone last row joins the batch before it, as BatchNorm needs."""
    size = min(size or rows, rows)
    order = np.arange(rows) if seed is None or size == rows else np.random.default_rng(seed).permutation(rows)
    starts = list(range(0, rows - (size > 1 and rows % size == 1), size))
    return [order[start:end] for start, end in zip(starts, [*starts[1:], rows], strict=True)]


class Progress:
    """Tells the consumer how far a round is, and holds it to the policy's max_steps."""

    def __init__(self, send: Callable[[int, int], None], expected: int, most: int) -> None:
        self._send, self._expected, self._most, self._sent = send, expected, most, time.monotonic()

    def at(self, step: int) -> None:
        if step > self._most:
            raise PolicyError(f"This node allows at most {self._most:,} steps in a round (max_steps).")
        if time.monotonic() - self._sent > _PROGRESS_EVERY:
            self._send(step, max(step, self._expected))
            self._sent = time.monotonic()


class RoundBatches:
    """`rest_of_pass` takes a seed and the number of batches to skip. `patients` says whose each row is."""

    def __init__(
        self,
        rest_of_pass: Callable[[int, int], Pass],
        patients: Patients,
        job: WorkerJob,
        *,
        seed: int,
        state: State,
        send_progress: Callable[[int, int], None],
    ) -> None:
        assert isinstance(job.request.command, Train) and job.request.setup
        self.command, self.state = job.request.command, state
        self._rest_of_pass, self._patients, self._seed = rest_of_pass, patients, seed
        self._used, self._unattributed = np.zeros(len(patients.numbers), np.int64), 0
        self._least = job.thresholds.min_update_rows
        self._step_rows = (job.request.setup.batch_size or len(self._used)) * (self.command.accumulate or 1)
        expected = self.command.steps or math.ceil(len(self._used) / self._step_rows) * (self.command.epochs or 0)
        self.progress, self.steps = Progress(send_progress, expected, job.max_steps), 0

    def __iter__(self) -> Iterator[list[Batch]]:
        """The batches of each step. Those of one step are of one pass."""
        state, steps, taken = self.state, self.command.steps, 0
        if not steps and state.position:  # A plan's own loop has left a pass unfinished.
            state.passes, state.position = state.passes + 1, 0
        for _ in itertools.count() if steps else range(self.command.epochs or 0):
            with closing(self._rest_of_pass(seeds.derive(self._seed, "pass", state.passes), state.position)) as rest:
                while group := list(itertools.islice(rest, self.command.accumulate or 1)):
                    taken += 1
                    self._count(group)
                    yield group
                    if steps and taken >= steps and not (taken == steps and self._needs_topping_up(steps)):
                        return
            if not state.position:
                raise DataError("The plan's loader gave no batch.")
            state.passes, state.position = state.passes + 1, 0

    def mean_loss(self, step: Callable[[list[Batch]], float]) -> float:
        """Take every step. Each gives its mean loss, which counts by its rows."""
        total, rows = 0.0, 0
        for group in self:
            size = sum(batch.rows for batch in group)
            total, rows = total + require_finite(step(group)) * size, rows + size
        return total / rows

    def note_rows(self, indices: Array) -> None:
        """A plan's own loop has trained on these."""
        self._used[indices] += 1

    def leave_out(self, groups: list[list[Batch]]) -> None:
        """These steps were not applied, so their rows hide nobody in the update."""
        self.steps -= len(groups)
        for group in groups:
            self._add(group, -1)

    def update_patients(self) -> int:
        """Rows that a plan's own loader does not show are taken to be as many patients' as the rows are on average."""
        everyone = self._patients.count()
        unseen = self._unattributed * everyone // len(self._used)
        return min(self._patients[self._used > 0].count() + unseen, everyone)

    def _needs_topping_up(self, steps: int) -> bool:
        """A round that meets the short end of a pass takes one step more, rather than fail the policy by chance."""
        return self.update_patients() < self._least <= steps * self._step_rows

    def _count(self, group: list[Batch]) -> None:
        self.steps += 1
        self.progress.at(self.steps)
        self.state.position += len(group)
        self._add(group, 1)

    def _add(self, group: list[Batch], times: int) -> None:
        for batch in group:
            if batch.indices is None:
                self._unattributed += times * batch.rows
            else:
                self._used[batch.indices] += times


def require_finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise RoundError("The loss became NaN or infinite. Lower the rate, or scale the features.")
    return loss
