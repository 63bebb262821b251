"""Rényi accounting for the Poisson-subsampled Gaussian mechanism (Mironov, Talwar and Zhang 2019).

A node's consumer keeps the ledger and never imports torch, so this cannot be Opacus's accountant. It has the same
orders and the same conversion to epsilon, and the tests hold it to the same figures.
"""

import math
from functools import lru_cache

import numpy as np

from fedmq.shared.data import split
from fedmq.shared.errors import PolicyError
from fedmq.shared.serde.messages import Mechanism, Train
from fedmq.shared.serde.tensors import Array

ORDERS = np.array([*(1 + tenths / 10 for tenths in range(1, 100)), *range(12, 64)])
LEAST_NOISE, _MOST_NOISE = 0.1, 1e6


@lru_cache(256)
def one_step(noise: float, rate: float) -> Array:
    if rate == 1:
        return ORDERS / (2 * noise**2)
    # E[(1 - q + q exp((2z - 1) / 2σ²))^α] for z ~ N(0, σ²). On so smooth a function the trapezoid rule is exact.
    z = np.arange(-14 * noise, ORDERS[-1] + 14 * noise, min(noise, noise**2) / 3)
    density = -(z**2) / (2 * noise**2)
    ratio = np.logaddexp(math.log1p(-rate), math.log(rate) + (2 * z - 1) / (2 * noise**2))
    moments = _log_sum(density + ORDERS[:, None] * ratio) - _log_sum(density)
    return np.maximum(moments, 0) / (ORDERS - 1)


def _log_sum(logs: Array) -> Array:
    top = logs.max(axis=-1)
    return top + np.log(np.exp(logs - top[..., None]).sum(axis=-1))


def cost(mechanism: Mechanism) -> Array:
    """At each of the orders. Costs add up."""
    return mechanism.steps * one_step(mechanism.noise, mechanism.rate)


def epsilon(spent: Array, delta: float) -> float:
    """By Theorem 21 of Balle et al. 2020."""
    bounds = spent - (math.log(delta) + np.log(ORDERS)) / (ORDERS - 1) + np.log((ORDERS - 1) / ORDERS)
    return max(0.0, float(bounds.min())) if spent.any() else 0.0


@lru_cache(256)
def _least_noise(target: float, delta: float, rate: float, steps: int) -> float:
    def enough(noise: float) -> bool:
        return epsilon(steps * one_step(noise, rate) + 1e-300, delta) <= target

    low, high = LEAST_NOISE, _MOST_NOISE
    if not enough(high):
        raise PolicyError(f"No noise gives an epsilon as small as {target:g} at a delta of {delta:g}. Raise either.")
    while high / low > 1.0001:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


def training_rows(rows: int, holdout: float) -> int:
    """The expected number of training rows. The true number depends on the data."""
    return max(1, round(rows * (1 - split.share(holdout))))


def mechanism(command: Train, batch_size: int | None, training: int) -> Mechanism:
    """One round on `training` rows. It follows from public numbers alone, so both sides can work it out."""
    privacy = command.privacy
    assert privacy
    batch = min(batch_size or training, training)
    rate, steps = batch / training, command.steps or (command.epochs or 1) * math.ceil(training / batch)
    noise = privacy.noise or _least_noise(privacy.epsilon, privacy.delta, rate, steps * privacy.rounds)
    return Mechanism(noise, rate, steps, privacy.clip, training)
