"""DP-SGD (Abadi et al. 2016). Sampling and noise come from the operating system, never from the run's seed."""

from collections.abc import Sized

import numpy as np

from fedmq.node.worker.trainer import Trainer
from fedmq.shared import weights
from fedmq.shared.optim.wrappers import BaseOptimizer
from fedmq.shared.privacy.randomness import Stream
from fedmq.shared.serde.messages import Mechanism


def step(trainer: Trainer, dataset: Sized, optimizer: BaseOptimizer, mechanism: Mechanism) -> tuple[float, int]:
    """The optimizer, and Scaffold with it, sees only the noised gradient. Returns the batch's loss and its size."""
    stream = Stream()  # made now, so that no two workers can have inherited it
    indices = np.flatnonzero(stream.uniform(len(dataset)) <= mechanism.rate)
    sums, loss = trainer.clipped_gradients(dataset, indices, mechanism.clip)
    expected = mechanism.rate * mechanism.rows  # The real size of the batch is private.
    for flat in map(weights.flat, sums.values()):
        for span in weights.spans(flat.size):
            flat[span] = (flat[span] + mechanism.noise * mechanism.clip * stream.normal(flat[span].size)) / expected
    trainer.step_by(sums, round(expected), optimizer)
    return loss, len(indices)
