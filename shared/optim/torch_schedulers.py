"""The state of a torch scheduler. That of a researcher's own may hold functions and other schedulers."""

from collections.abc import Mapping
from typing import Any

from fedmq.shared.optim.model import is_a


def state_of(scheduler: Any) -> dict[str, Any]:
    """Functions are settings, and are left out."""
    state = {}
    for name, value in scheduler.state_dict().items():
        if _is_scheduler(value):
            state[name] = state_of(value)
        elif not any(map(callable, value if isinstance(value, list | tuple) else [value])):
            state[name] = value
    return state


def restore(scheduler: Any, state: Mapping[str, Any]) -> None:
    inner = {name: value for name, value in vars(scheduler).items() if name in state and _is_scheduler(value)}
    for name, one in inner.items():
        restore(one, state[name])
    scheduler.load_state_dict({name: value for name, value in state.items() if name not in inner})


def _is_scheduler(value: object) -> bool:
    return is_a(value, "torch.optim.lr_scheduler", "LRScheduler")
