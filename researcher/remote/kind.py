"""Things that act like a tensor, and the one table through which every operation on them goes.

`torch.add(a, b)`, `a.add(b)` and `a + b` all become an `Operation` named "add". The operand with the deepest stack
of children handles it: by the handler that its class has registered for that name, or else by `dispatch`.
"""

import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, ClassVar, TypeVar

import torch

from fedmq.shared.errors import OperationError, PolicyError
from fedmq.shared.objects import operators, trees

_Handler = TypeVar("_Handler", bound=Callable[..., Any])
_signature = cache(inspect.signature)
_SYNONYMS = {"truediv": "div", "true_divide": "div", "mm": "matmul", "mv": "matmul", "view": "reshape"}
# What torch passes on when its own tensor is on the left of an operator, or is being indexed.
_FROM_DUNDER = {"div": "truediv", "idiv": "itruediv"}
NEEDS_VALUES = frozenset({"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"})


@dataclass(frozen=True)
class Operation:
    """`operator` is a name on the allow-list. Calling the operation carries it out on its operands."""

    operator: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        name = self.operator.rpartition(".")[2]
        name = name[1:] if self.operator.startswith("operator.") and operators.writes_first(self.operator) else name
        return _SYNONYMS.get(name, name)

    def map(self, function: Callable[[Any], Any]) -> "Operation":
        """The same operation, with `function` applied to each operand, also inside lists and keywords."""
        return replace(self, args=trees.mapped(function, self.args), kwargs=trees.mapped(function, self.kwargs))

    def operands(self, kind: Any) -> list[Any]:
        return [leaf for leaf in trees.leaves((self.args, self.kwargs)) if isinstance(leaf, kind)]

    def __call__(self) -> Any:
        if not (kinds := self.operands(TensorKind)):
            return operators.find(self.operator)(*self.args, **self.kwargs)
        top = max(kinds, key=lambda kind: kind._depth)
        for owner in type(top).__mro__:
            if handler := vars(owner).get("_handlers", {}).get(self.name):
                return self._handled(handler, top)
        return top.dispatch(self)

    def _handled(self, handler: Callable[..., Any], top: "TensorKind") -> Any:
        try:
            _signature(handler).bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise OperationError(f"{type(top).__name__} cannot do {self.name} so: {error}.") from None
        result = handler(*self.args, **self.kwargs)
        in_place = operators.writes_first(self.operator) and self.args[0] is top and top.child is not None
        return top._become(result) if in_place and type(result) is type(top) else result


class TensorKind:
    """Wraps a `child`: a tensor, or another kind. Unless a subclass says otherwise, operations pass through to it."""

    _handlers: ClassVar[dict[str, Callable[..., Any]]]
    _keeps: ClassVar[frozenset[str]] = frozenset()  # those of a tensor's attributes that are its own, not its child's
    __array_ufunc__ = None  # so that an array on the left leaves the operation to us

    def __init__(self, child: Any) -> None:
        self.child = child

    @classmethod
    def implements(cls, *names: str) -> Callable[[_Handler], _Handler]:
        """Decorates a function that takes an operation's operands, to handle it for this kind and its subclasses."""

        def register(handler: _Handler) -> _Handler:
            cls._handlers = vars(cls).get("_handlers", {}) | dict.fromkeys(names, handler)
            return handler

        return register

    def dispatch(self, operation: Operation) -> Any:
        """Any operation without a handler."""
        result = operation.map(lambda x: x.child if isinstance(x, type(self)) else x)()
        if result is self.child:
            return self
        return trees.mapped(lambda x: self.wrap(x) if isinstance(x, torch.Tensor | TensorKind) else x, result)

    def wrap(self, child: Any) -> Any:
        """One like this, around another child."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), child=child)
        return twin

    def get(self) -> Any:
        """The plain value, here."""
        return self.child.get() if isinstance(self.child, TensorKind) else self.child

    def _become(self, result: Any) -> Any:
        """The end of `x += y`, when a handler has made `result` of `x + y`."""
        self.child = result.child
        return self

    @property
    def _depth(self) -> int:
        return 1 + (self.child._depth if isinstance(self.child, TensorKind) else 0)

    @property
    def shape(self) -> torch.Size:
        return self.child.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("This has no axes, and so no length. If its values are needed, call `get()` first.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.child)

    def __getitem__(self, index: Any) -> Any:
        return Operation("operator.getitem", (self, index))()

    def __setitem__(self, index: Any, value: Any) -> None:
        Operation("operator.setitem", (self, index, value))()

    def __getattr__(self, name: str) -> Any:
        if name in operators.ATTRIBUTES:
            return Operation(f"get.{name}", (self,))()
        if name == "dtype":
            return self.child.dtype
        if name in NEEDS_VALUES:
            return partial(self._with_values, name)
        if f"Tensor.{name}" not in operators.public():
            raise AttributeError(f"{type(self).__name__} has no {name!r}: it is not among the operators allowed.")
        return lambda *args, **kwargs: Operation(f"Tensor.{name}", (self, *args), kwargs)()

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in operators.ATTRIBUTES or name in self._keeps:
            object.__setattr__(self, name, value)
        elif name in operators.SETTABLE:
            Operation(f"set.{name}", (self, value))()
        elif name == "data" and (value.shape, value.dtype) == (self.shape, self.dtype):
            self.data.copy_(value.detach())
        else:
            raise OperationError(
                f"Only grad, requires_grad, and data of the same shape and dtype can be set: not {name}."
            )

    def _with_values(self, name: str, *args: Any, **kwargs: Any) -> Any:
        raise OperationError(f"`{name}` needs plain values. Call `get()` first.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.child!r})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = getattr(function, "__name__", "")
        if name := _names().get(function):
            return Operation(name, tuple(args), dict(kwargs or {}))()
        if python := _python_operator("__pow__" if own == "pow" else own, tuple(args)):
            return python()
        if own in NEEDS_VALUES:
            return Operation("", tuple(args)).operands(TensorKind)[0]._with_values(own)
        raise PolicyError(f"{own or function} is not among the operators that nodes allow.")

    # The rest of Python's operators are added below. A type checker sees them through these.
    __add__: Any
    __sub__: Any
    __mul__: Any
    __neg__: Any
    __matmul__: Any
    __rshift__: Any
    __lt__: Any


@cache
def _names() -> dict[Any, str]:
    return {function: name for name, function in reversed(operators.public().items())}


def _python_operator(dunder: str, args: tuple[Any, ...]) -> Operation | None:
    name = dunder.strip("_")
    name = _FROM_DUNDER.get(name, name)
    if name not in operators.BINARY and name[1:] in operators.BINARY and name[0] == "r":
        return Operation(f"operator.{name[1:]}", args[::-1])
    return Operation(f"operator.{name}", args) if dunder.startswith("__") and hasattr(operator, f"__{name}__") else None


def _method(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if operands[-1] is None:
            return NotImplemented
        return Operation(f"operator.{name}", operands[::-1] if reflected else operands)()

    return method


for _name in operators.BINARY | operators.COMPARISONS | operators.UNARY:
    setattr(TensorKind, f"__{_name}__", _method(_name))
for _name in operators.BINARY:
    setattr(TensorKind, f"__r{_name}__", _method(_name, reflected=True))
    setattr(TensorKind, f"__i{_name}__", _method(f"i{_name}"))


class Logged(TensorKind):
    """Records the name of each operation in `log`, which its results share."""

    def __init__(self, child: Any) -> None:
        super().__init__(child)
        self.log: list[str] = []

    def dispatch(self, operation: Operation) -> Any:
        for log in {id(operand.log): operand.log for operand in operation.operands(Logged)}.values():
            log.append(operation.name)
        return super().dispatch(operation)
