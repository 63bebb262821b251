"""declearn registers each plug-in class by its name, once in a process. A plan's text defines those classes again."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

PLAN_MODULES = "fedmq_plan_"  # how the names of the modules begin that plans' texts run as
_REGISTERING = {
    "declearn.utils._register": ["register_type"],
    "declearn.utils._aggregate": ["register_type", "add_serialization_support"],
}
_lock = threading.RLock()


@contextmanager
def keeping_first() -> Iterator[None]:
    """In this block, a class whose name is taken is simply not registered. Without declearn, no name is taken."""
    with _lock:
        originals = [
            (sys.modules[module], name, getattr(sys.modules[module], name))
            for module, names in _REGISTERING.items()
            if module in sys.modules
            for name in names
        ]
        for module, name, function in originals:
            setattr(module, name, _unless_taken(function))
        try:
            yield
        finally:
            for module, name, function in originals:
                setattr(module, name, function)


def _unless_taken(register: Callable[..., object]) -> Callable[..., object]:
    def tolerant(cls: type | None = None, *arguments: Any, **options: Any) -> object:
        with suppress(KeyError):
            return register(cls, *arguments, **options)
        return cls

    return tolerant
