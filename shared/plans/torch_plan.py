"""The plan of a PyTorch model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from fedmq.shared.data.source import Source
from fedmq.shared.errors import PlanError
from fedmq.shared.plans.capture.assembly import capture
from fedmq.shared.plans.plan import Plan

try:
    import torch
except ImportError:
    raise PlanError("A TorchPlan needs PyTorch. Install it, or install fedmq with its `torch` extra.") from None


class TorchPlan(Plan):
    """Define `model`, `data` and `loss`. The other hooks have defaults."""

    framework: ClassVar[str] = "torch"
    local_parameters: ClassVar[Sequence[str]] = ()
    """Glob patterns of parameters and buffers that never leave the node."""

    lr: float = 0.01

    def model(self) -> torch.nn.Module:
        raise NotImplementedError

    def data(self, source: Source) -> torch.utils.data.Dataset[Any]:
        """A map-style dataset. Called once for the training rows, and once for the evaluation rows."""
        raise NotImplementedError

    def loss(self, model: torch.nn.Module, batch: Any) -> torch.Tensor:
        """The mean loss over the batch."""
        raise NotImplementedError

    def optimizer(self, model: torch.nn.Module) -> Any:
        """A torch optimizer, an (optimizer, scheduler) pair, or a `fedmq.optim.Optimizer`."""
        return torch.optim.SGD(model.parameters(), lr=self.lr)

    def predict(self, model: torch.nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Scores and targets for the built-in metrics. Scores are logits, or the values of a regression."""
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise PlanError("A batch is no pair of inputs and targets, so the built-in metrics need a `predict`.")
        inputs, weight = batch[0], next(model.parameters())
        if isinstance(inputs, torch.Tensor) and inputs.is_floating_point() and weight.is_floating_point():
            inputs = inputs.to(weight.dtype)
        return model(inputs), batch[1]

    def metrics(self, model: torch.nn.Module, batches: Iterable[Any]) -> Mapping[str, tuple[float, float]]:
        """The plan's own metrics, each as (sum, weight). The result is the sum of sums over the sum of weights."""
        return {}

    def loader(self, dataset: torch.utils.data.Dataset[Any], batch_size: int, training: bool) -> Iterable[Any]:
        """One pass over the dataset. torch's generator is seeded before each."""
        return torch.utils.data.DataLoader(dataset, batch_size, shuffle=training)

    def step(self, model: torch.nn.Module, batch: Any, optimizer: Any) -> torch.Tensor | float:
        """One step of training, which returns its loss. `optimizer` is what the `optimizer` hook made."""
        optimizer.zero_grad()
        loss = self.loss(model, batch)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise PlanError("`loss` must return a tensor with a single number, and not its item().")
        loss.backward()
        optimizer.step()
        return loss

    def source(self) -> str:
        return capture(self)
