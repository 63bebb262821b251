"""What a worker needs from a framework. Everything that is the same for all of them is in `plan_worker`."""

import os
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from fedmq.node.training import randomness
from fedmq.node.training.batches import Pass, RoundBatches
from fedmq.shared import generators
from fedmq.shared.algorithms.plan_step import Measured
from fedmq.shared.data.source import Source
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import OnError
from fedmq.shared.optim.model import Value
from fedmq.shared.optim.wrappers import BaseOptimizer
from fedmq.shared.serde.messages import Labels, Train
from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import Weights

MERSENNE_WORDS = 624  # of 32 bits, in the state of Python's, NumPy's and torch's global generators


def fingerprint(numbers: Array) -> float:
    """One number for a row's values. Zeros at its end, as padding adds them, make no difference."""
    with np.errstate(all="ignore"):
        return float(np.arcsinh(numbers) @ np.cos(np.arange(len(numbers))))


class Trainer(ABC):
    """A `dataset` argument is what this trainer's own `dataset` or `joined` made. Callers know only its length."""

    has_classes = False  # on which the model's shape depends

    def seed(self, seed: int) -> None:
        """Seed every global generator, and those that are yet to be made."""
        generators.seed_global(seed)
        randomness.seed(seed)

    def checkpoint(self) -> tuple[Callable[[], None], Sequence[object]]:
        """A function that puts the model back as it is now, but for its weights, and the objects that it is made of."""
        return lambda: None, ()

    def seed_secretly(self) -> None:
        """Fill every global generator's whole state from the operating system. A seed of 32 bits could be guessed."""
        np.random.seed(np.frombuffer(os.urandom(4 * MERSENNE_WORDS), np.uint32))
        random.seed(os.urandom(32))

    @abstractmethod
    def dataset(self, source: Source, labels: Labels | None) -> Sized:
        """Call the plan's `data`, and check what it returns. `labels` are the cohort's, once they are agreed."""

    @abstractmethod
    def joined(self, datasets: Sequence[Any]) -> Sized:
        """One after the other."""

    @abstractmethod
    def fingerprints(self, dataset: Any) -> Array:
        """The `fingerprint` of each row."""

    def require_fitting(self, dataset: Any, own: Labels, agreed: Labels) -> None:  # noqa: B027
        """Refuse rows that do not fit this node's declared labels, or the model that the cohort's labels shape."""

    def examine(self, dataset: Any, rows: Array) -> None:  # noqa: B027
        """Refuse a plan that cannot learn from these rows one at a time."""

    def features(self, dataset: Any) -> int:
        """Their number, where the model's shape depends on it."""
        return 0

    def outline(self, source: Source) -> tuple[int, list[Label]]:
        """The number of features and the targets that `data` makes of a source whose values may mean nothing."""
        return 0, []

    def targets(self, dataset: Any) -> Array:
        """Each row's class, if the model `has_classes`."""
        raise NotImplementedError

    @abstractmethod
    def load(self, labels: Labels, shared: Weights, fixed: Weights, local: Weights) -> None:
        """Make the model hold these weights. `local` replaces its part of `fixed`."""

    @abstractmethod
    def weights(self) -> tuple[Weights, Weights]:
        """The shared and the local ones."""

    @abstractmethod
    def batches(self, dataset: Any, seed: int | None, skip: int = 0) -> Pass:
        """The rest of one pass: for training if there is a seed, else for evaluation."""

    @abstractmethod
    def optimizers(self) -> dict[str, BaseOptimizer]:
        """New ones, from the plan. There is exactly one unless the plan takes its own steps."""

    @abstractmethod
    def training(self, optimizers: dict[str, BaseOptimizer]) -> AbstractContextManager[None]:
        """The context in which to `train` or `step_by`."""

    @abstractmethod
    def train(self, dataset: Any, batches: RoundBatches, optimizers: dict[str, BaseOptimizer]) -> tuple[float, int]:
        """Returns the mean loss, and the number of steps."""

    @abstractmethod
    def trainable(self) -> set[str]:
        """The shared weights that a gradient moves."""

    def statistics(self) -> set[str]:
        """The shared weights that rows can move without a gradient."""
        return set()

    @abstractmethod
    def clipped_gradients(
        self, dataset: Any, rows: Array, patients: Array, clip: float, on_error: OnError, precision: str | None = None
    ) -> Weights:
        """The sum of the patients' gradients, each cut to the norm `clip`. `patients` has a number for each row."""

    @abstractmethod
    def step_by(self, gradients: Weights, rows: int, optimizer: BaseOptimizer, command: Train) -> None:
        """Step as if these were the gradients of a batch of so many rows."""

    @abstractmethod
    def gradients(self, dataset: Any) -> tuple[Weights, float]:
        """Of the mean loss over all rows, and that loss."""

    @abstractmethod
    def measure(self, dataset: Any, metrics: Sequence[str]) -> Measured: ...

    @abstractmethod
    def to_array(self, value: Value) -> Array: ...
