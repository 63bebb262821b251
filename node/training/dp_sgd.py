"""DP-SGD (Abadi et al. 2016), by patient. All its randomness comes from the operating system, never from a seed."""

import numpy as np

from fedmq.node.training.patients import PrivateRows
from fedmq.node.training.trainer import Trainer
from fedmq.shared import weights
from fedmq.shared.optim.wrappers import BaseOptimizer
from fedmq.shared.privacy.randomness import Stream
from fedmq.shared.serde.messages import Mechanism, Train


def step(
    trainer: Trainer, patients: PrivateRows, optimizer: BaseOptimizer, mechanism: Mechanism, command: Train
) -> None:
    """The optimizer, and Scaffold with it, sees only the noised gradient."""
    stream = Stream()  # made now, so that no two workers can have inherited it
    drawn = stream.uniform(patients.count) <= mechanism.rate
    rows = np.flatnonzero(drawn[patients.numbers])
    trainer.seed_secretly()
    sums = trainer.clipped_gradients(
        patients.dataset, rows, patients.numbers[rows], mechanism.clip, patients.on_error, command.precision
    )
    expected = mechanism.rate * mechanism.rows  # The real size of the batch is private.
    for flat in map(weights.flat, sums.values()):
        for span in weights.spans(flat.size):
            flat[span] = (flat[span] + mechanism.noise * mechanism.clip * stream.normal(flat[span].size)) / expected
    trainer.seed_secretly()  # How far the rows moved the generators would show an optimizer how many were drawn.
    trainer.step_by(sums, round(expected), optimizer, command)
