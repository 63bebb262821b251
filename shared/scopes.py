"""Defaults for the objects that are made in a block of code. Each thread and each asyncio task has its own."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fedmq.shared.errors import ConfigError

# Factories that make floats unless told otherwise, and those that go by their arguments.
_FLOAT = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.eye, torch.linspace, torch.logspace}
_INFERRING = {torch.tensor, torch.full, torch.arange}
_INTEGER = {torch.randint, torch.randperm}


@dataclass(frozen=True)
class Scope:
    """A `device` or `dtype` of None leaves the choice to torch."""

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    attrs: Mapping[str, str] = field(default_factory=lambda: MappingProxyType({}))
    prefix: str = ""
    _counts: defaultdict[str, "itertools.count[int]"] = field(
        default_factory=lambda: defaultdict(itertools.count), repr=False, compare=False
    )

    def name(self, hint: str) -> str:
        """The next automatic name, such as "trial/add_0"."""
        return _joined(self.prefix, f"{hint}_{next(self._counts[hint])}")


_current: ContextVar[Scope] = ContextVar("fedmq scope")


def current_scope() -> Scope:
    if (found := _current.get(None)) is None:
        _current.set(found := Scope())
    return found


def set_default_device(device: str | torch.device | None) -> None:
    """Set the device of remote objects for this thread or task, until the scope that it is in ends."""
    _current.set(replace(current_scope(), device=_device(device)))


@contextmanager
def scope(
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    attrs: Mapping[str, str] | None = None,
    prefix: str = "",
) -> Iterator[Scope]:
    """Set the defaults for remote objects, and for torch's own factories. What is not given stays as it was."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"A scope's dtype must be one of torch's floating-point dtypes, not {dtype!r}.")
    texts = [prefix, *attrs, *attrs.values()] if isinstance(attrs, Mapping) else [prefix, attrs or ""]
    if not all(isinstance(text, str) for text in texts) or isinstance(attrs, str):
        raise ConfigError("A scope's prefix must be text, and its attrs must map text to text.")
    outer = current_scope()
    merged = MappingProxyType({**outer.attrs, **(attrs or {})})
    inner = Scope(_device(device) or outer.device, dtype or outer.dtype, merged, _joined(outer.prefix, prefix))
    # Without a prefix of its own, a scope that counted anew would repeat the names of the one around it.
    token = _current.set(inner if prefix else replace(inner, _counts=outer._counts))
    try:
        with _Defaults():
            yield current_scope()
    finally:
        _current.reset(token)


def with_defaults(factory: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a call to one of torch's factories, with the current scope's where it has none."""
    current, given = current_scope(), dict(kwargs)
    if current.device and given.get("device") is None and factory in _FLOAT | _INFERRING | _INTEGER:
        given["device"] = current.device
    floats = factory in _FLOAT or (factory in _INFERRING and _has_float([*args, *kwargs.values()]))
    if current.dtype and given.get("dtype") is None and given.get("out") is None and floats:
        given["dtype"] = current.dtype
    return given


class _Defaults(TorchFunctionMode):
    """torch keeps modes by thread, so this one has no state and asks for the scope of the task that is running."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **with_defaults(func, args, kwargs or {}))


def _has_float(value: object) -> bool:
    return type(value) is float or (isinstance(value, list | tuple) and any(map(_has_float, value)))


def _device(device: str | torch.device | None) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise ConfigError(f'{device!r} is not a device. Name one such as "cpu" or "cuda:0".') from None


def _joined(*parts: str) -> str:
    return "/".join(filter(None, parts))
