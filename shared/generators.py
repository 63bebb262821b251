"""The random generators of NumPy, torch and Python, behind one interface."""

import random
import sys
from typing import Any

import numpy as np


def kind_of(value: object) -> str | None:
    """None for what is no generator, and for the system's, which has no state."""
    if isinstance(value, np.random.Generator):
        return "numpy"
    if isinstance(value, np.random.RandomState):
        return "legacy"
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else "python"
    torch = sys.modules.get("torch")
    return "torch" if torch and isinstance(value, torch.Generator) else None


def new(kind: str) -> Any:
    if kind == "torch":
        import torch

        return torch.Generator()
    return {"numpy": np.random.default_rng, "legacy": np.random.RandomState, "python": random.Random}[kind]()


def state_of(generator: Any) -> Any:
    """As a tree that `serialize` takes."""
    match kind_of(generator):
        case "numpy":
            return generator.bit_generator.state
        case "python":
            return generator.getstate()
        case "torch":
            return generator.get_state().numpy()
    return generator.get_state(legacy=False)


def restore(generator: Any, state: Any) -> None:
    match kind_of(generator):
        case "numpy":
            generator.bit_generator.state = state
        case "python":
            generator.setstate(state)
        case "torch":
            generator.set_state(sys.modules["torch"].tensor(state))
        case _:
            generator.set_state(state)


def reseed(generator: Any, seed: int) -> None:
    match kind_of(generator):
        case "numpy":
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        case "torch":
            generator.manual_seed(seed)
        case _:
            generator.seed(seed % 2**32)


def seed_global(seed: int) -> None:
    """Those of NumPy and Python."""
    np.random.seed(seed % 2**32)
    random.seed(seed)
