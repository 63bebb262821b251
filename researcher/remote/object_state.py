"""What the researcher's side knows of the object behind a pointer. Reading it never asks the node."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fedmq.shared.objects import trees
from fedmq.shared.serde.messages import Reference, Symbol

# In a Reference, an empty dtype means "not a tensor". This one stands for a tensor of which only the shape is known.
_UNKNOWN_DTYPE = "unknown"


@dataclass
class ObjectState:
    shape: torch.Size | None = None
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    is_sparse: bool = False
    has_history: bool = False  # whether a gradient would flow through it, to what it was computed from
    pending: bool = False  # while the command that makes the object, or may resize it, waits in a batch
    is_weight: bool = False  # whether it is a parameter or a buffer of a remote module
    kinds: Sequence[object] = ()  # those that the object is a copy of, which keep their shares and pointers alive

    @property
    def is_tensor_or_pending(self) -> bool:
        return self.pending or self.shape is not None

    @property
    def dtype_name(self) -> str:
        """Its dtype, as a `Reference` has it."""
        if self.dtype:
            return str(self.dtype).removeprefix("torch.")
        return "" if self.shape is None else _UNKNOWN_DTYPE

    def update(self, reference: Reference) -> None:
        """Take what the node has reported."""
        self.shape = torch.Size(reference.shape) if reference.dtype else None
        if reference.dtype in ("", _UNKNOWN_DTYPE):
            self.dtype = None
        else:
            self.dtype = trees.from_symbol(Symbol("torch", reference.dtype))
        self.device = torch.device(reference.device) if reference.device else None
        self.is_sparse = reference.is_sparse
        self.has_history = reference.has_history

    def end_pending(self, outcome: object) -> None:
        """Take the outcome of the command that was waiting. It is None if the command failed or never ran."""
        self.pending = False
        if isinstance(outcome, Reference):
            self.update(outcome)
