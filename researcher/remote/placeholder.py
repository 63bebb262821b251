"""A base class that torch takes for a tensor, though it has no values and none of a tensor's methods.

torch's optimizers, its gradient clipping and `nn.Parameter` check that they are given tensors, partly in C++.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

import torch

from fedmq.researcher.remote.kind import TensorKind, values_error
from fedmq.shared.objects import trees

if TYPE_CHECKING:
    _Tensor = object  # None of a tensor's members is inherited.
else:
    _Tensor = torch.Tensor


class Placeholder(_Tensor):
    """A kind lists this after `TensorKind` among its bases."""

    _inherited: ClassVar[frozenset[str]]  # the public members that the kind would have from `torch.Tensor` alone

    def __init_subclass__(cls) -> None:
        own = {name for base in cls.__mro__[: cls.__mro__.index(Placeholder)] for name in vars(base)}
        cls._inherited = frozenset(name for name in dir(torch.Tensor) if not name.startswith("_")) - own

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        return torch.Tensor._make_wrapper_subclass(cls, (), device=torch.device("cpu"))  # type: ignore[type-var]  # noqa: SLF001

    @classmethod
    def __torch_dispatch__(
        cls, kernel: object, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> NoReturn:
        """Only what torch does not offer to `__torch_function__` gets this far, such as `torch.tensor(x)`."""
        raise values_error(trees.instances((args, kwargs), TensorKind)[0], "Making a local tensor")

    def __getattribute__(self, name: str) -> Any:
        if name in type(self)._inherited:  # noqa: SLF001
            raise AttributeError(name)  # Python then asks the kind's `__getattr__`.
        return object.__getattribute__(self, name)

    def __dir__(self) -> list[str]:
        return [name for name in object.__dir__(self) if name not in self._inherited]
