"""Between a torch module and named arrays: which tensors are shared, frozen or local, each tied one counted once."""

import fnmatch
import random
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fedmq.shared import generators, weights
from fedmq.shared.errors import ConfigError, PlanError
from fedmq.shared.plans.torch_plan import TorchPlan
from fedmq.shared.serde.messages import Labels
from fedmq.shared.serde.tensors import Array, narrow
from fedmq.shared.text import listed
from fedmq.shared.weights import Parts, Weights

Tensors = dict[str, torch.Tensor]
# The floats that NumPy itself lacks cross as integers of their size.
_CARRIERS = {1: (torch.uint8, np.uint8), 2: (torch.int16, np.int16)}
_global_generators = threading.RLock()  # Experiments in several threads would draw from each other's seeds.


@dataclass(frozen=True)
class Partition:
    """A model's tensors by name: those that are aggregated, those that never change, and those that stay on a node."""

    shared: Tensors
    frozen: Tensors
    local: Tensors

    @property
    def all(self) -> Tensors:
        return self.shared | self.frozen | self.local


def to_array(tensor: torch.Tensor) -> Array:
    """A tensor as a NumPy array. It is not copied if it is contiguous and on the CPU."""
    tensor = tensor.detach().to_dense().cpu().contiguous()
    if tensor.itemsize <= 2 and (dtype := narrow(str(tensor.dtype).removeprefix("torch."))) is not None:
        return tensor.view(_CARRIERS[dtype.itemsize][0]).numpy().view(dtype)
    return tensor.numpy()


def to_tensor(array: Array) -> torch.Tensor:
    if array.itemsize <= 2 and narrow(name := array.dtype.type.__name__) is not None:
        return torch.from_numpy(array.view(_CARRIERS[array.itemsize][1])).view(getattr(torch, name))
    return torch.from_numpy(array)


def to_arrays(tensors: Mapping[str, torch.Tensor]) -> Weights:
    return {name: to_array(tensor) for name, tensor in tensors.items()}


def frozen_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The layers whose own parameters are all frozen. Their running statistics are frozen with them."""
    return [
        layer
        for layer in model.modules()
        if (own := list(layer.parameters(recurse=False))) and not any(p.requires_grad for p in own)
    ]


def partition(model: torch.nn.Module, plan: TorchPlan) -> Partition:
    patterns = [plan.local_parameters] if isinstance(plan.local_parameters, str) else plan.local_parameters
    state = {name: t for name, t in model.state_dict(keep_vars=True).items() if isinstance(t, torch.Tensor)}
    if any(map(torch.nn.parameter.is_lazy, state.values())):
        raise PlanError("The model has lazy layers. Give them their sizes, or run it once at the end of `model`.")
    local: set[int] = set()
    for pattern in patterns:
        matched = [name for name in state if fnmatch.fnmatchcase(name, pattern)]
        if not matched:
            raise PlanError(f"{pattern!r} in local_parameters matches nothing. The model has: {listed(state, 30)}.")
        local.update(id(state[name]) for name in matched)
    frozen = {id(p) for p in model.parameters() if not p.requires_grad}
    frozen.update(id(buffer) for layer in frozen_layers(model) for buffer in layer.buffers(recurse=False))
    parts, seen = Partition({}, {}, {}), set()
    for name, tensor in state.items():
        if id(tensor) in seen:  # A tied tensor goes by the first of its names.
            continue
        seen.add(id(tensor))
        if id(tensor) in frozen:
            parts.frozen[name] = tensor
        elif id(tensor) in local:
            parts.local[name] = tensor
        else:
            parts.shared[name] = tensor
    return parts


def assign(tensors: Tensors, arrays: Weights) -> None:
    with torch.no_grad():
        for name, array in arrays.items():
            tensors[name].copy_(to_tensor(array))


def outline(tensors: Tensors) -> Weights:
    """Arrays of the same shapes and dtypes that take no memory."""
    zeros = {dtype: to_array(torch.zeros((), dtype=dtype)) for dtype in {tensor.dtype for tensor in tensors.values()}}
    return {name: np.broadcast_to(zeros[tensor.dtype], tensor.shape) for name, tensor in tensors.items()}


def seed_torch(seed: int, device: str = "cpu") -> None:
    if device == "cpu":
        # `torch.manual_seed` would also queue a call, with a stack trace, for each kind of GPU that is never used.
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for the length of the block, and then restore their states."""
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    seed_torch(seed)
    generators.seed_global(seed)
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def build(plan: TorchPlan, seed: int) -> torch.nn.Module:
    with _global_generators, seeded(seed):
        model = plan.model()
    if not isinstance(model, torch.nn.Module):
        raise PlanError(f"`model` must return a torch.nn.Module, not {type(model).__name__}.")
    return model


def initial(plan: TorchPlan, seed: int, labels: Labels, start: Weights | None) -> Parts:
    """The weights that a run begins with: `start`, or those of a newly built model."""
    model = build(plan, seed)
    parts = partition(model, plan)
    if start is not None:
        local = set(map(id, parts.local.values()))  # These may be left out, under each of their names.
        own = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if id(tensor) in local}
        try:
            model.load_state_dict(own | {name: to_tensor(array) for name, array in start.items()})
        except RuntimeError as error:
            raise ConfigError(f"`weights` do not fit the plan's model. {error}") from None
    trainable = tuple(name for name, tensor in parts.shared.items() if tensor.requires_grad)
    if not trainable:
        raise PlanError("The model has no parameter to train together: all are frozen or local.")
    return Parts(to_arrays(parts.shared), to_arrays(parts.frozen | parts.local), trainable)


def assemble(plan: TorchPlan, seed: int, labels: Labels, arrays: Weights) -> torch.nn.Module:
    """The plan's model with these weights, in evaluation mode."""
    model = build(plan, seed)
    tensors = partition(model, plan).all
    if problem := weights.mismatch(arrays, outline(tensors)):
        raise PlanError(f"The stored weights do not fit the model that the plan builds now: {problem}.")
    assign(tensors, arrays)
    return model.eval()


def final(plan: TorchPlan, labels: Labels, arrays: Weights) -> Weights:
    """A run's arrays as the model holds them."""
    return arrays


def local_names(plan: TorchPlan, seed: int) -> list[str]:
    return list(partition(build(plan, seed), plan).local) if plan.local_parameters else []


def shared_state(plan: TorchPlan, model: torch.nn.Module) -> Tensors:
    """The model's state dict, without its local layers."""
    local = set(map(id, partition(model, plan).local.values()))
    state = model.state_dict(keep_vars=True)
    return {name: tensor.detach() for name, tensor in state.items() if id(tensor) not in local}


def starting_weights(start: object) -> Weights:
    """The arrays in an experiment's `weights` argument: a module, a state dict, or the path of one."""
    if isinstance(start, str | Path):
        path = Path(start).expanduser()
        try:
            from safetensors.torch import load_file

            with path.open("rb") as file:
                is_safetensors = file.read(9)[8:] == b"{"  # its header's length, and then that JSON
            start = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
        except Exception as error:
            raise ConfigError(f"Cannot read a state dict from {path}: {error}") from error
    state = start.state_dict() if isinstance(start, torch.nn.Module) else start
    if not isinstance(state, Mapping) or not all(isinstance(v, torch.Tensor | np.ndarray) for v in state.values()):
        raise ConfigError(
            "`weights` must be a module, a state dict, or the path of one from torch.save or safetensors."
        )
    return {
        name: np.array(value) if isinstance(value, np.ndarray) else to_array(value).copy()
        for name, value in state.items()
    }


def export(model: torch.nn.Module, path: Path) -> None:
    """Save the model's state dict: with `torch.save` for a path in .pt or .pth, and otherwise as safetensors.

    A tied tensor is written under each of its names, so that `load_state_dict` takes the file as it is.
    """
    from safetensors.torch import save_file

    write = torch.save if path.suffix.lower() in (".pt", ".pth") else save_file
    write({name: tensor.detach().contiguous().clone() for name, tensor in model.state_dict().items()}, path)
