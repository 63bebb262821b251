"""What a plug-in holds or exchanges, as a tree that `serialize` takes. No such tree goes through declearn's decoder.

A value that trees have no kind for becomes a dict with a single key, which names its kind.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
from declearn.model.api import Vector
from declearn.model.sklearn import NumpyVector
from declearn.optimizer.modules import AuxVar

from fedmq.shared import generators
from fedmq.shared.errors import OptimizerError
from fedmq.shared.optim.model import Value, Values, is_a
from fedmq.shared.optim.registry import PLAN_MODULES
from fedmq.shared.serde.tensors import Array

Native = Callable[[Value], Value]  # converts an array or a tensor to what the model computes with
_VECTOR, _TENSOR, _DEQUE, _AUX_VAR = "declearn vector", "torch tensor", "bounded queue", "declearn aux variable"
_GENERATOR, _NUMPY_GENERATOR = "random generator", "bit_generator"  # The second is a key of NumPy's own state.
OTHER = "other object"


class Unstorable(OptimizerError):
    """A value of a kind that no tree can hold."""


def unchanged(value: Value) -> Value:
    return value


def to_vector(values: Values) -> Vector:
    """Arrays or tensors as a declearn vector. Scalars get an axis, since some of its operations fail without one."""
    shaped = {name: value.reshape(value.shape or 1) for name, value in values.items()}
    if any(is_a(value, "torch", "Tensor") for value in shaped.values()):
        from declearn.model.torch import TorchVector

        return TorchVector(shaped)
    return NumpyVector(shaped)


def from_aux(value: object, native: Native) -> Vector | float:
    """A Scaffold variate as declearn computes with it. It is a number, a dict of arrays or a declearn vector."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return float(value)
    values = value.coefs if isinstance(value, Vector) else value
    if not isinstance(values, Mapping) or not values or not all(hasattr(item, "shape") for item in values.values()):
        raise OptimizerError(f"An aux variable must be a number or a dict of arrays, not {type(value).__name__}.")
    return to_vector({name: native(item) for name, item in values.items()})


def to_aux(value: Vector | float) -> Values | float:
    return dict(value.coefs) if isinstance(value, Vector) else value


def _refused(value: object, *_: object) -> object:
    raise Unstorable(f"A {type(value).__name__} is none of: numbers, text, arrays, vectors, and containers of those.")


def plain(value: Any, other: Callable[[Any], object] = _refused) -> Any:
    """Its tensors become NumPy arrays, which may share their memory. `other` gives the tree of any other object."""
    if value is None or isinstance(value, bool | int | float | complex | str | bytes | np.generic):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return value
    if is_a(value, "torch", "Tensor"):
        return {_TENSOR: _array(value)}
    if isinstance(value, Vector):
        return {_VECTOR: {name: _array(item) for name, item in value.coefs.items()}}
    if isinstance(value, AuxVar):
        return {_AUX_VAR: (type(value).__name__, plain(value.to_dict()))}
    if isinstance(value, deque):
        return {_DEQUE: (plain(list(value), other), value.maxlen)}
    if isinstance(value, Counter):
        return Counter(value)
    if isinstance(value, dict):
        return {key: plain(item, other) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(plain(item, other) for item in value)
    if kind := generators.kind_of(value):
        return generators.state_of(value) if kind == "numpy" else {_GENERATOR: (kind, generators.state_of(value))}
    return other(value)


def as_arrays(tree: Any) -> Any:
    """A tree of `plain` for people to look at: vectors, tensors and aux variables are just what they hold."""
    if isinstance(tree, list | tuple):
        return list(map(as_arrays, tree))
    if not isinstance(tree, dict):
        return tree
    if _AUX_VAR in tree or _DEQUE in tree:
        return as_arrays(tree[_AUX_VAR][1] if _AUX_VAR in tree else tree[_DEQUE][0])
    if _VECTOR in tree or _TENSOR in tree:
        return tree.get(_VECTOR, tree.get(_TENSOR))
    return {key: as_arrays(item) for key, item in tree.items()}


def revived(
    tree: Any, native: Native, plugin: object, current: Any = None, other: Callable[..., object] = _refused
) -> Any:
    """What `plain` was given, for this `plugin`. A `current` generator, defaultdict or object is given the content."""

    def inner(item: object, now: object = None) -> Any:
        return revived(item, native, plugin, now, other)

    if isinstance(tree, list | tuple | set):
        nows = itertools.chain(current if isinstance(current, list | tuple) else (), itertools.repeat(None))
        return type(tree)(map(inner, tree, nows))
    if not isinstance(tree, dict) or isinstance(tree, Counter):
        return tree
    if OTHER in tree:
        return other(tree[OTHER], current, inner, plugin)
    if _VECTOR in tree:
        return to_vector({name: native(item) for name, item in tree[_VECTOR].items()})
    if _TENSOR in tree:
        import torch

        return torch.as_tensor(native(tree[_TENSOR]) if tree[_TENSOR].dtype.kind == "f" else tree[_TENSOR])
    if _AUX_VAR in tree:
        name, fields = tree[_AUX_VAR]
        return aux_variable(name, inner(fields), plugin)
    if _DEQUE in tree:
        items, most = tree[_DEQUE]
        return deque(inner(items), most)
    if _GENERATOR in tree or _NUMPY_GENERATOR in tree:
        kind, state = tree.get(_GENERATOR, ("numpy", tree))
        generators.restore(generator := current or generators.new(kind), state)
        return generator
    items = {key: inner(item, current.get(key) if isinstance(current, dict) else None) for key, item in tree.items()}
    if isinstance(current, dict) and type(current) is not dict:
        current.clear()
        current.update(items)
        return current
    return items


def aux_variable(name: str, fields: Mapping[str, object], module: object) -> Any:
    """An instance of the `AuxVar` class of this name. A module that never names that class gets its fields alone.

    A researcher's process also has the copy of each class that a plan's text makes, so the module's own is preferred.
    """
    namesakes = [kind for kind in _subclasses(AuxVar) if kind.__name__ == name]
    if not namesakes:
        return SimpleNamespace(**fields)
    declared = getattr(module, "auxvar_cls", None)

    def nearness(kind: type) -> tuple[bool, ...]:
        is_copy = kind.__module__.startswith(PLAN_MODULES)
        return kind is declared, kind.__module__ == type(module).__module__, not is_copy

    return max(reversed(namesakes), key=nearness).from_dict(dict(fields))


def leaves(tree: object) -> Iterator[object]:
    if isinstance(tree, dict | list | tuple | set):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _array(value: Any) -> Array:
    if not is_a(value, "torch", "Tensor"):
        return np.asarray(value)
    tensor = value.detach().to_dense().cpu()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
