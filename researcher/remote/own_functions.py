"""A user's own `torch.autograd.Function`, on pointers and in traced code.

torch offers `Function.apply` to neither `__torch_function__` nor a mode, so its `forward` would run and its `backward`
be lost. `intercept` therefore wraps it, once for the process. Calls on plain tensors pass through.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction

from fedmq.researcher.remote import recorder
from fedmq.researcher.remote.kind import Operation, TensorKind


@dataclass(frozen=True, kw_only=True)
class Application(Operation):
    """`function.apply(*args)`, on its way down a stack of kinds."""

    function: Any

    def _on_tensors(self) -> Any:
        return self.function.apply(*self.args, **self.kwargs)


def intercept() -> None:
    # `Function.apply` calls this base's. A method that was bound earlier, as in `f = Square.apply`, does so too.
    _SingleLevelFunction.apply = classmethod(_apply)  # type: ignore[attr-defined]


def _apply(function: type[torch.autograd.Function], /, *args: object, **kwargs: object) -> object:
    if any(isinstance(argument, TensorKind) for argument in (*args, *kwargs.values())):
        return Application("Function.apply", args, kwargs, function=function)()
    result = super(_SingleLevelFunction, function).apply(*args, **kwargs)  # type: ignore[misc]
    if active := recorder.current():
        active.note_function(function.__name__, (*args, *kwargs.values()), result)
    return result
