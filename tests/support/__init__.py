"""What several test modules share."""

import hashlib
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]
FEATURES = ["a", "b", "c"]


def shared(*parts):
    """A path in the folder of public data beside the checkout. The test is skipped where that is absent."""
    path = ROOT.parent.joinpath("shared", *parts)
    if not path.exists():
        pytest.skip(f"{path} is absent: it holds public data that is not part of the project")
    return path


def table(rows, seed, shift=0.0):
    """Three features, a binary label `y` and a continuous `value`, which both depend on them."""
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(rows, 3)) + shift).astype(np.float32).astype(np.float64)
    value = x @ [1.0, -2.0, 0.5] + shift + rng.normal(size=rows)
    return pd.DataFrame(x, columns=FEATURES).assign(y=(value > 0).astype(int), value=value.astype(np.float32))


def hospitals():
    return {"lyon": table(60, 1), "nice": table(100, 2, shift=0.7), "oslo": table(80, 3, shift=-0.5)}


def bits(model):
    """A digest that differs if any bit of a torch model or an estimator does."""
    if hasattr(model, "coef_"):
        return hashlib.sha256(model.coef_.tobytes() + model.intercept_.tobytes()).hexdigest()
    import fedmq

    return hashlib.sha256(fedmq.serialize(dict(model.state_dict()))).hexdigest()


def until(condition, seconds=120):
    """The first truthy result of `condition`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)
    return result
