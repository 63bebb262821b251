"""Defaults for the objects that are made in a block of code. Each thread and each asyncio task has its own."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import MappingProxyType

import torch
from torch.overrides import TorchFunctionMode

from fedmq.shared.errors import ConfigError

# torch's factories, by the dtype that they make by default: floats, that of their arguments, or integers.
_FLOAT = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.eye, torch.linspace, torch.logspace}
_INFERRING = {torch.tensor, torch.full, torch.arange}
_INTEGER = {torch.randint, torch.randperm}


@dataclass(frozen=True)
class Scope:
    """The defaults that `fedmq.scope` has set. A `device` or `dtype` of None leaves the choice to torch."""

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    attrs: Mapping[str, str] = field(default_factory=lambda: MappingProxyType({}))
    prefix: str = ""
    _counts: defaultdict[str, "itertools.count[int]"] = field(
        default_factory=lambda: defaultdict(itertools.count), repr=False, compare=False
    )

    def name(self, hint: str) -> str:
        """The next automatic name for an object, such as "trial/add_0" for the hint "add"."""
        return _joined(self.prefix, f"{hint}_{next(self._counts[hint])}")


_current: ContextVar[Scope] = ContextVar("fedmq scope")


def current_scope() -> Scope:
    """The defaults in force in this thread or asyncio task: its `device`, `dtype`, `attrs` and `prefix`.

    >>> with fedmq.scope(prefix="trial"), fedmq.scope(prefix="arm"):
    ...     fedmq.current_scope().prefix
    'trial/arm'
    """
    found = _current.get(None)
    if found is None:
        found = Scope()
        _current.set(found)
    return found


def set_default_device(device: str | torch.device | None) -> None:
    """Set the device on which nodes keep the objects that this thread or asyncio task makes. None unsets it.

    Inside a `scope`, the setting ends with that scope. The node's policy must allow the device.

    >>> fedmq.set_default_device("meta")
    >>> fedmq.VirtualNode("lyon").torch.zeros(2).device
    device(type='meta')
    >>> fedmq.set_default_device(None)
    """
    _current.set(replace(current_scope(), device=_device(device)))


@contextmanager
def scope(
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    attrs: Mapping[str, str] | None = None,
    prefix: str = "",
) -> Iterator[Scope]:
    """A context that sets the defaults for new remote objects, and for torch's own factories such as `torch.zeros`.

    Scopes nest, and what is not given stays as it was. Each thread and each asyncio task has its own.

    >>> lyon = fedmq.VirtualNode("lyon")
    >>> with fedmq.scope(dtype=torch.float64, attrs={"arm": "a"}, prefix="trial"):
    ...     zeros = lyon.torch.zeros(2)
    >>> zeros.name, zeros.dtype, zeros.attrs
    ('trial/zeros_0', torch.float64, {'arm': 'a'})

    Args:
        device: The device of what factories make, and of what is put on a node.
        dtype: The floating-point dtype that factories use. Those that make integers are not affected.
        attrs: Text that is attached to each new remote object, added to that of the outer scope.
        prefix: The start of the automatic names of remote objects, after the outer scope's prefix.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"A scope's dtype must be one of torch's floating-point dtypes, not {dtype!r}.")
    if not isinstance(prefix, str) or not _valid_attrs(attrs):
        raise ConfigError("A scope's prefix must be text, and its attrs must map text to text.")
    outer = current_scope()
    # The inner scope goes on counting names where the outer one is, unless a prefix of its own keeps them apart.
    counting_from = Scope() if prefix else outer
    inner = replace(
        counting_from,
        device=_device(device) or outer.device,
        dtype=dtype or outer.dtype,
        attrs=MappingProxyType({**outer.attrs, **(attrs or {})}),
        prefix=_joined(outer.prefix, prefix),
    )
    token = _current.set(inner)
    try:
        with _Defaults():
            yield current_scope()
    finally:
        _current.reset(token)


def with_defaults(
    factory: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """The keywords of a call to one of torch's factories, with the scope's device and dtype where it gives none."""
    current, given = current_scope(), dict(kwargs)
    if current.device and given.get("device") is None and factory in _FLOAT | _INFERRING | _INTEGER:
        given["device"] = current.device
    floats = factory in _FLOAT or (factory in _INFERRING and _has_float([*args, *kwargs.values()]))
    if current.dtype and given.get("dtype") is None and given.get("out") is None and floats:
        given["dtype"] = current.dtype
    return given


class _Defaults(TorchFunctionMode):
    """Applies the current scope to torch's own factories.

    torch keeps modes by thread, and tasks share a thread. So this mode has no state, and looks up the scope each time.
    """

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return func(*args, **with_defaults(func, args, kwargs or {}))


def _valid_attrs(attrs: object) -> bool:
    if isinstance(attrs, Mapping):
        return all(isinstance(text, str) for text in (*attrs, *attrs.values()))
    return not attrs and not isinstance(attrs, str)


def _has_float(value: object) -> bool:
    return type(value) is float or (isinstance(value, list | tuple) and any(map(_has_float, value)))


def _device(device: str | torch.device | None) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise ConfigError(f'{device!r} is not a device. Name one such as "cpu" or "cuda:0".') from None


def _joined(*parts: str) -> str:
    return "/".join(filter(None, parts))
