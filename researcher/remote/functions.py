"""Functions and modules on a node. Their code is never sent: each call is traced here into a graph of operators."""

import copy
import dataclasses
import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from fedmq.researcher.remote import ties
from fedmq.researcher.remote.kind import NoSuchMember, Operation
from fedmq.researcher.remote.pointer import Location, Pointer, checked_node, move_together, reachable
from fedmq.researcher.remote.tracing import inputs_of, trace
from fedmq.shared.errors import ConfigError, OperationError
from fedmq.shared.objects import trees
from fedmq.shared.serde.messages import ObjectMessage


class RemoteFunction(Pointer):
    """A pointer to a function or module, made by `node.put`. Calling it runs the code's operators on the node.

    It has a module's parameters, buffers and submodules under their names, as pointers. The object on the node, which
    `get()` downloads, is the module's `state_dict`. For a function that is empty.

    >>> lyon = fedmq.VirtualNode("lyon")
    >>> double = lyon.put(lambda v: v * 2)
    >>> double(lyon.put(torch.tensor([1, 2]))).get()
    tensor([2, 4])
    """

    def __init__(self, node: Location, labels: ObjectMessage, module: nn.Module, weights: dict[int, Pointer]) -> None:
        """`module` is a private copy to trace. `weights` has a pointer for each of its tensors, by Python's `id`."""
        super().__init__(node, labels.id or 0)
        self._weights = weights
        self._children: dict[str, RemoteFunction] = {}
        self._is_child = False
        self._original: nn.Module | None = None
        self._module = module
        node.commands.store(dataclasses.replace(labels, object=self._state()), self)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        args, kwargs = trees.mapped(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, (args, kwargs))
        inputs = inputs_of(args, kwargs)
        local = _tensors_of(self._module)
        weights = [self._weights[id(tensor)] for tensor in local.values()]
        ties.require_none_trains_apart(dict(zip(local, weights, strict=True)))
        try:
            # Without gradients, TorchScript would choose fused kernels that no node allows.
            with torch.set_grad_enabled(torch.is_grad_enabled() or bool(_scripted_parts(self._module))):
                graph = trace(self._module, args, kwargs, list(zip(local.values(), weights, strict=True)))
        finally:
            _restore(self._module, local)
        return self.dispatch(Operation("graph.run", (graph, [*weights, *inputs], self)))

    # The weights.

    def named_parameters(self) -> Iterator[tuple[str, Pointer]]:
        """The name of each of the module's parameters, and a pointer to it. A function has none."""
        return ((name, self._weights[id(tensor)]) for name, tensor in self._module.named_parameters())

    def parameters(self) -> Iterator[Pointer]:
        """A pointer to each of the module's parameters, for an optimizer of `torch.optim`."""
        return (pointer for _, pointer in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Pointer]]:
        """The name of each of the module's buffers, and a pointer to it."""
        return ((name, self._weights[id(tensor)]) for name, tensor in self._module.named_buffers())

    def buffers(self) -> Iterator[Pointer]:
        """A pointer to each of the module's buffers."""
        return (pointer for _, pointer in self.named_buffers())

    def state_dict(self) -> dict[str, Pointer]:
        """Like `Module.state_dict`, with a pointer for each tensor. Nothing is downloaded."""
        with self._node.batch():
            return {name: pointer.detach() for name, pointer in self._state().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Like `Module.load_state_dict`, from local tensors or from pointers on the same node."""
        if not isinstance(state_dict, Mapping) or not all(isinstance(x, torch.Tensor) for x in state_dict.values()):
            raise ConfigError("`load_state_dict` takes a dict of tensors or pointers, as `state_dict()` gives.")
        examples = {name: torch.zeros(()).expand(value.shape) for name, value in state_dict.items()}
        try:
            unmatched = self._module.load_state_dict(examples, strict)
        except RuntimeError as error:
            raise OperationError(f"These weights do not fit the module. {error}") from None
        with self._node.batch(), torch.no_grad():
            # The copies come first, since a value may be another of this module's weights.
            values = {name: state_dict[name].clone() for name in self._state() if name in state_dict}
            for name, pointer in self._state().items():
                if name in values:
                    pointer.copy_(values[name])
        return unmatched

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Like `Module.zero_grad`."""
        with self._node.batch():
            for pointer in self.parameters():
                if set_to_none:
                    pointer.grad = None
                elif pointer.grad is not None:
                    pointer.grad.zero_()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Like `Module.requires_grad_`: freeze the parameters, or let them train. Returns this pointer."""
        with self._node.batch():
            for pointer in self.parameters():
                pointer.requires_grad = requires_grad
        return self

    def train(self, mode: bool = True) -> Self:
        """Like `Module.train`: choose how layers such as dropout behave in later calls. Returns this pointer."""
        self._module.train(mode)
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    # The submodules.

    def named_children(self) -> Iterator[tuple[str, "RemoteFunction"]]:
        """The name of each direct submodule, and a pointer to it."""
        return ((name, self.get_submodule(name)) for name, _ in self._module.named_children())

    def children(self) -> Iterator["RemoteFunction"]:
        """A pointer to each direct submodule."""
        return (child for _, child in self.named_children())

    def named_modules(
        self, memo: object = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, "RemoteFunction"]]:
        """This module and all within it, each with its name. A local module that holds this one gives the arguments."""
        for name, _ in self._module.named_modules(remove_duplicate=remove_duplicate):
            yield ".".join(filter(None, (prefix, name))), self.get_submodule(name)

    def modules(self) -> Iterator["RemoteFunction"]:
        """This module and all within it."""
        return (module for _, module in self.named_modules())

    def get_submodule(self, target: str) -> "RemoteFunction":
        """A pointer to the submodule of a name such as "encoder.0". It shares its weights with this module."""
        if not target:
            return self
        name, _, rest = target.partition(".")
        if name not in self._children:
            module = getattr(self._module, name, None)
            if not isinstance(module, nn.Module):
                raise ConfigError(f"The module has no submodule {name!r}. `named_modules()` lists those that it has.")
            labels = ObjectMessage(None, trees.new_id(), readers=(), name=f"{self.name}/{name}", attrs=dict(self.attrs))
            self._children[name] = RemoteFunction(self._node, labels, module, self._weights)
            self._children[name]._is_child = True  # noqa: SLF001
        return self._children[name].get_submodule(rest)

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self).get("_module"), name, _ABSENT) if not name.startswith("_") else _ABSENT
        if isinstance(found, nn.Module):
            return self.get_submodule(name)
        if isinstance(found, torch.Tensor) and id(found) in self._weights:
            return self._weights[id(found)]
        if isinstance(found, int | float | str | tuple | None):
            return found
        raise NoSuchMember(f"A remote module has no {name!r}. Call it, or change the local module and put that.")

    def __setattr__(self, name: str, value: object) -> None:
        if "_module" in vars(self) and name not in (*vars(self), "garbage_collect_data", "name", "tags", "description"):
            raise OperationError(f"Cannot set {name} on a remote module. Change the local module, and put it again.")
        object.__setattr__(self, name, value)

    def __getitem__(self, index: object) -> Any:
        """A submodule of a `Sequential`, a `ModuleList` or a `ModuleDict`, or else an entry of the `state_dict`."""
        names = list(self._module._modules)  # noqa: SLF001 (`named_children` leaves out one that is used twice)
        if isinstance(index, int):
            return self.get_submodule(names[index])
        if not isinstance(index, str):
            raise ConfigError("A remote module is indexed by one position or name.")
        return self.get_submodule(index) if index in names else super().__getitem__(index)

    def __len__(self) -> int:
        return len(self._module)  # type: ignore[arg-type]

    # What torch asks of a module. So `isinstance(layer, nn.Dropout)` works, and a local module finds these weights.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(vars(self).get("_module", self))

    @property
    def _parameters(self) -> dict[str, Pointer]:
        return {name: self._weights[id(tensor)] for name, tensor in self._module.named_parameters(recurse=False)}

    @property
    def _buffers(self) -> dict[str, Pointer]:
        return {name: self._weights[id(tensor)] for name, tensor in self._module.named_buffers(recurse=False)}

    # The module as a whole.

    def to(self, *args: object, **kwargs: object) -> Pointer:
        """Refused, since a module's dtype and device are settled when it is put."""
        raise OperationError("Convert the local module before you put it. For a device, put it within a `fedmq.scope`.")

    def get(self, reason: str = "", timeout: float | None = None) -> Any:
        """Download the `state_dict`. After `module.send(node)`, that is loaded into the module, which is returned."""
        state = super().get(reason, timeout)
        if self._original is None:
            return state
        self._original.load_state_dict(state, strict=False)  # A module's extra state has stayed here.
        return self._original

    def comes_back_as(self, module: nn.Module) -> Self:
        """Make `get` load the weights into this local module, and return it. `module.send` does so."""
        self._original = module
        return self

    def move(self, to: Location) -> Self:
        """Send the parameters and buffers straight to the node `to`. Later calls run there."""
        if checked_node(to) is self.location:
            return self
        if self._is_child:
            raise OperationError("This is a part of a module. Move the whole module.")
        move_together(list(self._weights.values()), to)
        self._follow_weights(to)
        return self

    def _follow_weights(self, to: Location) -> None:
        self.delete()
        self.location = to
        self.garbage_collect_data = True
        labels: dict[str, Any] = {
            "tags": self.tags,
            "description": self.description,
            "name": self.name,
            "attrs": dict(self.attrs),
        }
        to.commands.store(ObjectMessage(self._state(), self.id_at_location, readers=(), **labels), self)
        for child in self._children.values():
            child._follow_weights(to)  # noqa: SLF001

    @property
    def _node(self) -> Location:
        return reachable(self.location, "pointer")

    def _state(self) -> dict[str, Pointer]:
        """The weights by their names in the `state_dict`. Tied ones have one pointer under two names."""
        state = self._module.state_dict(keep_vars=True)
        return {name: self._weights[id(tensor)] for name, tensor in state.items() if id(tensor) in self._weights}


_ABSENT = object()


def put_code(node: Location, message: ObjectMessage) -> RemoteFunction:
    """Put the function or the module that a message carries on a node."""
    original = message.object if isinstance(message.object, nn.Module) else _Function(message.object)
    tensors = _tensors_of(original)
    if any(map(nn.parameter.is_lazy, tensors.values())):
        raise ConfigError("The module has lazy layers, which have no weights yet. Call it once here, and then put it.")
    module = _copy(original)
    weights = {}
    with node.batch():
        for name, copied in _tensors_of(module).items():
            id_there = trees.new_id()
            weight = ObjectMessage(tensors[name], id_there, readers=(), name=f"{message.name}/{name}")
            pointer = node.commands.store(dataclasses.replace(weight, attrs=message.attrs), Pointer(node, id_there))
            pointer.state.is_weight = True
            weights[id(copied)] = pointer
        ties.note_copies(original, {name: weights[id(copied)] for name, copied in _tensors_of(module).items()})
        return RemoteFunction(node, message, module, weights)


class _Function(nn.Module):
    """A plain function, as a module without weights."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = _saved_and_loaded(function) if isinstance(function, torch.jit.ScriptFunction) else function

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.function(*args, **kwargs)


@torch.inference_mode(False)
def _copy(module: nn.Module) -> nn.Module:
    """A private copy to trace."""
    if isinstance(module, _Function):
        return module
    try:
        return copy.deepcopy(module, memo={id(part): _saved_and_loaded(part) for part in _scripted_parts(module)})
    except (RuntimeError, TypeError) as error:
        raise ConfigError(
            f"A module is copied when it is put, and `copy.deepcopy` fails on this one: {error}"
        ) from None


def _scripted_parts(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(part, torch.jit.ScriptModule)]


def _saved_and_loaded(script: object) -> Any:
    """Once TorchScript has run, it keeps fused kernels, and a trace cannot see their gradients. This copy has none."""
    with warnings.catch_warnings(action="ignore"):  # The user has seen the deprecation warning when scripting.
        saved = io.BytesIO()
        torch.jit.save(script, saved)
        return torch.jit.load(io.BytesIO(saved.getvalue()))


def _tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def _restore(module: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Raise if a call has replaced any of these weights, which are first put back."""
    replaced = [name for name, tensor in _tensors_of(module).items() if tensor is not tensors.get(name)]
    for name in replaced:
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, tensors.get(name))
    if replaced:
        raise OperationError(f"The module assigns a new tensor to {replaced[0]}. Change it in place, with `copy_`.")
