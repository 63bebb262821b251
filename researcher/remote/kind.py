"""The base class of objects that act like a tensor, and how an operation on them finds its handler.

`torch.add(a, b)`, `a.add(b)` and `a + b` all become an `Operation` named "add". The operand with the deepest stack
of children handles it: with the handler that its class has registered for that name, or else with `dispatch`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial, singledispatch
from types import UnionType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeVar

import numpy as np
import torch

from fedmq.researcher.remote import spellings
from fedmq.shared.errors import FedmqError, OperationError, PolicyError
from fedmq.shared.objects import operators, trees
from fedmq.shared.plans import signatures
from fedmq.shared.serde import bundle
from fedmq.shared.serde.codec import Recordable
from fedmq.shared.serde.messages import PackedKind

_Handler = TypeVar("_Handler", bound=Callable[..., object])
_handlers: dict[type, dict[str, Callable[..., object]]] = {}  # by kind, and then by the name of the operation
_signature = cache(signatures.of)
_SYNONYMS = {"truediv": "div", "true_divide": "div", "mm": "matmul", "mv": "matmul", "view": "reshape"}
# These turn a tensor into Python values.
_NEEDS_VALUES = frozenset({"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"})
# Functions of torch that a kind answers with its method of the same name.
_ABOUT_THE_TENSOR = frozenset({"numel", "is_complex", "is_floating_point"})


class NoSuchMember(OperationError, AttributeError):
    """It is an `AttributeError` so that `hasattr` works."""


@dataclass(frozen=True)
class Operation:
    """An operator with its operands, as `TensorKind.dispatch` receives it. Calling the operation carries it out.

    `operator` is a name on the allow-list, such as "torch.add" or "Tensor.sum". `args` and `kwargs` are the operands.

    >>> operation = fedmq.Operation("torch.add", (torch.tensor(1), torch.tensor(2)))
    >>> operation.name, operation()
    ('add', tensor(3))
    >>> operation.map(lambda operand: operand * 10)()
    tensor(30)
    """

    operator: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The short name that handlers are registered by: "add" for `torch.add`, `a.add(b)`, `a + b` and `a += b`."""
        name = self.operator.rpartition(".")[2]
        if self.operator.startswith("operator.") and operators.writes_first(self.operator):
            name = name.removeprefix("i")
        return _SYNONYMS.get(name, name)

    def map(self, function: Callable[[Any], object]) -> "Operation":
        """The same operation, with `function` applied to each operand, also inside lists and keywords."""
        return replace(self, args=trees.mapped(function, self.args), kwargs=trees.mapped(function, self.kwargs))

    def operands(self, kind: type | UnionType | tuple[type, ...]) -> list[Any]:
        """The operands that are instances of `kind`, also inside lists and keywords."""
        return [leaf for leaf in trees.leaves((self.args, self.kwargs)) if isinstance(leaf, kind)]

    def __call__(self) -> Any:
        kinds = self.operands(TensorKind)
        if not kinds:
            return self._on_tensors()
        top = max(kinds, key=depth)
        if handler := _handler_for(type(top), self.name):
            return self._run_handler(handler, top)
        return top.dispatch(self)

    def _on_tensors(self) -> Any:
        return operators.find(self.operator)(*self.args, **self.kwargs)

    def _run_handler(self, handler: Callable[..., object], top: "TensorKind") -> object:
        try:
            _signature(handler).bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise OperationError(f"{type(top).__name__} cannot do {self.name} with these arguments: {error}.") from None
        result = handler(*self.args, **self.kwargs)
        in_place = operators.writes_first(self.operator) and self.args[0] is top and top.child is not None
        return assigned(top, result) if in_place and result is not top and type(result) is type(top) else result


class TensorKind:
    """The base class of objects that act like a tensor. Each wraps a `child`: a tensor, or another kind.

    Python's operators, a tensor's methods and torch's functions all work on a kind, as far as nodes allow them. By
    default an operation runs on the child, and its result is wrapped again. A subclass changes single operations with
    `implements`, or all of them by overriding `dispatch`. A kind has the `dtype` of the tensor that it stands for.

    >>> class Capped(fedmq.TensorKind):
    ...     pass
    >>> @Capped.implements("add")
    ... def add(a, b):
    ...     return Capped((a.child + b).clamp(max=3))
    >>> ((Capped(torch.tensor([1, 5])) + 1) * 2).get()
    tensor([4, 6])
    """

    # Attributes of a tensor, such as `grad`, that this kind stores itself instead of setting them on its child.
    _own_attributes: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, child: object) -> None:
        self.child: Any = child

    @classmethod
    def implements(cls, *names: str) -> Callable[[_Handler], _Handler]:
        """A decorator that makes a function handle the operations of these `names`, for this kind and its subclasses.

        The names are those of `Operation.name`. The function gets the operands as they were written, so in `1 + x`
        this kind is the second.
        """

        def register(handler: _Handler) -> _Handler:
            _handlers.setdefault(cls, {}).update(dict.fromkeys(names, handler))
            return handler

        return register

    def dispatch(self, operation: Operation) -> Any:
        """Carry out an operation that has no handler. This default runs it on the children, and wraps the results."""
        result = operation.map(lambda x: x.child if isinstance(x, type(self)) else x)()
        if result is self.child:
            return self
        return trees.mapped(lambda x: self.wrap(x) if isinstance(x, torch.Tensor | TensorKind) else x, result)

    def wrap(self, child: object) -> Self:
        """A new object of this kind, with the same attributes, around another child. `__init__` is not called."""
        wrapped = object.__new__(type(self))
        vars(wrapped).update(vars(self), child=child)
        return wrapped

    def get(self) -> Any:
        """The plain local value, with every kind in the stack unwrapped, decoded or downloaded."""
        return self.child.get() if isinstance(self.child, TensorKind) else self.child

    def as_record(self) -> object:
        """The record that `serialize` writes for this object: its class's name, and its attributes."""
        state = trees.mapped(as_part_of_record, self.__getstate__())
        return PackedKind(name_of_kind(type(self)), bundle.serialize(state))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @property
    def shape(self) -> torch.Size:
        """The shape of the tensor that this stands for."""
        return self.child.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    def dim(self) -> int:
        """The number of dimensions, like `ndim`."""
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the length of the dimension `dim`."""
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        """The number of elements."""
        return self.shape.numel()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(
                f"This {type(self).__name__} has no axes, and so no length. If you need its value, call `get()` first."
            )
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __reversed__(self) -> Any:
        return self.flip(0)

    def __contains__(self, value: object) -> bool:
        return bool((self == value).any())  # type: ignore[attr-defined]

    def __bool__(self) -> bool:
        return bool(self.child)

    def __getitem__(self, index: object) -> Any:
        return Operation("operator.getitem", (self, index))()

    def __setitem__(self, index: object, value: object) -> None:
        Operation("operator.setitem", (self, index, value))()

    def __getattr__(self, name: str) -> Any:
        if name in operators.ATTRIBUTES:
            return Operation(f"get.{name}", (self,))()
        if name == "dtype":
            return self.child.dtype
        if name in _NEEDS_VALUES:
            return partial(self._refuse_without_values, name)
        if f"Tensor.{name}" not in operators.public():
            raise NoSuchMember(f"{type(self).__name__} has no {name!r}: it {operators.NOT_ALLOWED}")
        return lambda *args, **kwargs: Operation(f"Tensor.{name}", (self, *args), kwargs)()

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in operators.ATTRIBUTES or name in self._own_attributes:
            object.__setattr__(self, name, value)
        elif name in operators.SETTABLE:
            Operation(f"set.{name}", (self, value))()
        elif name == "data" and (value.shape, value.dtype) == (self.shape, self.dtype):
            self.data.copy_(value.detach())
        else:
            raise OperationError(
                f"Cannot set {name}. You can set grad, requires_grad, and data to a tensor of the same shape and dtype."
            )

    def _refuse_without_values(self, name: str, *args: object, **kwargs: object) -> NoReturn:
        """Stands in for a method such as `item`, and so takes any arguments."""
        raise values_error(self, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.child!r})"

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if found := spellings.operator_of(function):
            operator, is_reflected = found
            return Operation(operator, tuple(reversed(args) if is_reflected else args), dict(kwargs or {}))()
        name = getattr(function, "__name__", "")
        if name in _NEEDS_VALUES:
            raise values_error(trees.instances(args, TensorKind)[0], name)
        if name in _ABOUT_THE_TENSOR:
            return getattr(args[0], name)()
        if name.startswith("_foreach"):
            raise PolicyError(f"Nodes do not allow {name}. Leave out `foreach`.")
        raise PolicyError(f"{name or function} {operators.NOT_ALLOWED}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: object) -> object:
        if method == "__call__" and not options and (found := spellings.operator_of(ufunc)):
            return Operation(found[0], operands)()
        return self.__array_function__(ufunc)

    def __array_function__(self, function: Callable[..., object], *_: object) -> NoReturn:
        error = values_error(self, f"numpy.{function.__name__}")
        error.advise("Or use torch's function for the same.")
        raise error

    if TYPE_CHECKING:
        # Python's operators are added in a loop below. These are the ones we use, on operands that are no deeper.
        def __add__(self, other: object) -> Self: ...
        def __radd__(self, other: object) -> Self: ...
        def __sub__(self, other: object) -> Self: ...
        def __rsub__(self, other: object) -> Self: ...
        def __mul__(self, other: object) -> Self: ...
        def __rmul__(self, other: object) -> Self: ...
        def __matmul__(self, other: object) -> Self: ...
        def __rmatmul__(self, other: object) -> Self: ...
        def __pow__(self, other: object) -> Self: ...
        def __rshift__(self, other: object) -> Self: ...
        def __and__(self, other: object) -> Self: ...
        def __lt__(self, other: object) -> Self: ...
        def __neg__(self) -> Self: ...


Tensorlike = torch.Tensor | TensorKind
Recordable.register(TensorKind)  # A pointer could not inherit from it, since torch's tensors have their own metaclass.


# A kind's methods are public, so these are functions. A kind that differs registers its own version.


@singledispatch
def depth(kind: TensorKind) -> int:
    """How many kinds are stacked here, above a tensor or a pointer."""
    return 1 + (depth(kind.child) if isinstance(kind.child, TensorKind) else 0)


@singledispatch
def assigned(target: TensorKind, result: TensorKind) -> TensorKind:
    """Finish `target += y`, after a handler has computed the sum as `result`. Returns what `target` is afterwards."""
    require_assignable(target, result)
    target[...] = result  # in place, so that its views and what it is a view of change too
    return target


def require_assignable(target: TensorKind, result: TensorKind) -> None:
    if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
        raise OperationError(
            "The result has another shape or dtype, so it cannot be written in place. Use `x = x + y`."
        )


def name_of_kind(kind: type) -> str:
    """What a record calls a class. The modules within a package may change."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__qualname__}"


@singledispatch
def as_part_of_record(value: object) -> object:
    """One of a kind's attributes, in a form that can be serialized."""
    return trees.to_symbol(value)


@singledispatch
def values_error(kind: TensorKind, name: str) -> FedmqError:
    """The error for something, such as `item`, that needs the plain values of this kind."""
    return OperationError(f"`{name}` needs plain values. Call `get()` first.")


def _handler_for(kind: type, name: str) -> Callable[..., object] | None:
    for base in kind.__mro__:
        if handler := _handlers.get(base, {}).get(name):
            return handler
    return None


def _method(name: str, reflected: bool = False) -> Callable[..., object]:
    def method(*operands: object) -> object:
        if operands[-1] is None:  # so that `x == None` is False, without asking a node
            return NotImplemented
        return Operation(f"operator.{name}", operands[::-1] if reflected else operands)()

    return method


for _name in operators.BINARY | operators.COMPARISONS | operators.UNARY:
    setattr(TensorKind, f"__{_name}__", _method(_name))
for _name in operators.BINARY:
    setattr(TensorKind, f"__r{_name}__", _method(_name, reflected=True))
    setattr(TensorKind, f"__i{_name}__", _method(f"i{_name}"))
