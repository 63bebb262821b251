"""The operator on the allow-list that a function of torch, a special method or a ufunc of NumPy stands for."""

import operator
from collections.abc import Callable
from functools import cache

import numpy as np

from fedmq.shared.objects import operators

# torch's names for Python's operators, where they differ. We see them when a plain tensor is on the left.
_FROM_DUNDER = {"div": "truediv", "idiv": "itruediv"}
# Python's operators, as NumPy calls them when an array is on the left.
_FROM_UFUNC: dict[object, str] = {
    np.add: "add",
    np.subtract: "sub",
    np.multiply: "mul",
    np.true_divide: "truediv",
    np.floor_divide: "floordiv",
    np.remainder: "mod",
    np.power: "pow",
    np.matmul: "matmul",
    np.left_shift: "lshift",
    np.right_shift: "rshift",
    np.bitwise_and: "and",
    np.bitwise_or: "or",
    np.bitwise_xor: "xor",
    np.equal: "eq",
    np.not_equal: "ne",
    np.less: "lt",
    np.less_equal: "le",
    np.greater: "gt",
    np.greater_equal: "ge",
}


def operator_of(function: Callable[..., object]) -> tuple[str, bool] | None:
    """The operator's name, and whether the function takes its operands in reverse, as `__radd__` does."""
    if allowed_name := _allowed_names().get(function):
        return allowed_name, False
    if isinstance(function, np.ufunc):
        return (f"operator.{_FROM_UFUNC[function]}", False) if function in _FROM_UFUNC else None
    own_name = getattr(function, "__name__", "")
    name = _FROM_DUNDER.get(own_name.strip("_"), own_name.strip("_"))
    if name not in operators.BINARY and name.startswith("r") and name[1:] in operators.BINARY:
        return f"operator.{name[1:]}", True
    if (own_name.startswith("__") or own_name == "pow") and hasattr(operator, f"__{name}__"):
        return f"operator.{name}", False
    return None


@cache
def _allowed_names() -> dict[Callable[..., object], str]:
    """The name on the allow-list of each of torch's functions. One with several names gets the first."""
    return {function: name for name, function in reversed(operators.public().items())}
