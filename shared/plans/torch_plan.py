"""The plan of a PyTorch model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from fedmq.shared.data.source import Source
from fedmq.shared.errors import PlanError
from fedmq.shared.plans.capture.assembly import capture
from fedmq.shared.plans.plan import Plan, Predicts

try:
    import torch
except ImportError:
    raise PlanError("A TorchPlan needs PyTorch. Install it, or install fedmq with its `torch` extra.") from None


class TorchPlan(Plan):
    """What the nodes run to train a PyTorch model. Subclass it, and define `model`, `data` and `loss`.

    The other hooks have defaults. Annotated class attributes are the plan's fields, and the keyword arguments of its
    constructor. A field that holds numbers, booleans, None or `Literal` choices may change without a new approval.

    Attributes:
        lr: A field: the learning rate of the default optimizer.
        local_parameters: Glob patterns of the parameters and buffers that never leave the node, such as `["*norm*"]`.
        predicts: What `predict` gives: "logits", "probabilities" or "values". By default it follows from the loss.
        round: The number of the current round, for hooks to read.
        assets: The path of each of the experiment's assets, for hooks to read.

    Example:
        class Heart(fedmq.TorchPlan):
            hidden: int = 32

            def model(self):
                return nn.Sequential(nn.Linear(13, self.hidden), nn.ReLU(), nn.Linear(self.hidden, 2))

            def data(self, source):
                return source.tensors(target="disease")

            def loss(self, model, batch):
                x, y = batch
                return nn.functional.cross_entropy(model(x), y)

        fedmq.Experiment(Heart(hidden=64, lr=0.1), cohort).run(rounds=10)
    """

    framework: ClassVar[str] = "torch"
    local_parameters: ClassVar[Sequence[str]] = ()
    """Glob patterns of parameters and buffers that never leave the node."""
    predicts: ClassVar[Predicts | None] = None
    """What the scores of `predict` are. With None, it follows from the loss."""

    lr: float = 0.01

    def model(self) -> torch.nn.Module:
        """Return a new module. It is built by the researcher, for the starting weights, and again on each node."""
        raise NotImplementedError

    def data(self, source: Source) -> torch.utils.data.Dataset[Any]:
        """Return a map-style `Dataset` of the node's rows in `source`, usually with `source.tensors(target)`.

        It is called once for the training rows and once for the evaluation rows, and `source.training` says which.
        With `dp`, it is called for each patient alone.
        """
        raise NotImplementedError

    def loss(self, model: torch.nn.Module, batch: Any) -> torch.Tensor:
        """Return the mean loss over `batch`, as a tensor with one number. The batch is on the model's device."""
        raise NotImplementedError

    def optimizer(self, model: torch.nn.Module) -> Any:
        """Return the optimizer of `model`. The default is SGD at the rate `self.lr`.

        It is called in each round, and the optimizer's state is carried over from the round before. Return one of:

        - a torch optimizer;
        - a pair of a torch optimizer and its scheduler, which steps once a round;
        - a `fedmq.optim.Optimizer`;
        - a dict of those, if the plan defines its own `step` or `train_round`.
        """
        return torch.optim.SGD(model.parameters(), lr=self.lr)

    def predict(self, model: torch.nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `(scores, targets)` of a batch, for the built-in metrics.

        A row has one score, or one for each class, and for Dice a map of those. `predicts` says what they are. The
        default takes the batch for `(inputs, targets)`, and gives the inputs to the model.
        """
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise PlanError("A batch is not a pair of inputs and targets, so the built-in metrics need a `predict`.")
        inputs = batch[0]
        weight = next(model.parameters())
        if isinstance(inputs, torch.Tensor) and inputs.is_floating_point() and weight.is_floating_point():
            inputs = inputs.to(weight.dtype)
        return model(inputs), batch[1]

    def metrics(self, model: torch.nn.Module, batches: Iterable[Any]) -> Mapping[str, tuple[float, float]]:
        """Return the plan's own metrics over a node's evaluation `batches`, as `{name: (sum, weight)}`.

        The overall value is the total of the nodes' sums over the total of their weights. So for a mean over rows,
        the weight is the number of rows. Ask for a metric by its name in `validate` or `evaluate`.
        """
        return {}

    def loader(self, dataset: torch.utils.data.Dataset[Any], batch_size: int, training: bool) -> Iterable[Any]:
        """Return the batches of one pass over `dataset`. The default is a `DataLoader` that shuffles in training.

        Define it for a sampler or a `collate_fn` of your own. torch's generator is seeded before each pass. A plan
        that defines it cannot be used with `dp`.
        """
        return torch.utils.data.DataLoader(dataset, batch_size, shuffle=training)

    def step(self, model: torch.nn.Module, batch: Any, optimizer: Any) -> torch.Tensor | float:
        """Train on one batch, and return its loss. The default is `zero_grad`, `loss`, `backward` and `step`.

        `optimizer` has `zero_grad` and `step`, and is a dict of several if the `optimizer` hook returned a dict.
        Gradients that are still accumulated at the end of a round are applied. A plan that defines `step` cannot be
        used with `dp`, Scaffold, `accumulate`, `clip_norm` or `precision`.
        """
        optimizer.zero_grad()
        loss = checked_loss(self.loss(model, batch))
        loss.backward()
        optimizer.step()
        return loss

    def train_round(self, model: torch.nn.Module, loader: Any, optimizer: Any) -> torch.Tensor | float:
        """Train `model` for a whole round with a loop of your own, or a library's, and return the round's mean loss.

        `loader` gives the round's batches, on the model's device: as many as the experiment's `epochs` or `steps` say.
        A trainer that draws its own takes `loader.dataset` and `loader.batch_size`. `optimizer` is that of the
        `optimizer` hook, with its state from the round before. What cannot be used with `step` cannot be with this.

        Example:
            def train_round(self, model, loader, optimizer):
                trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
                trainer.fit(Wrapped(model, optimizer), loader)
                return trainer.callback_metrics["loss"]
        """
        losses = [torch.as_tensor(self.step(model, batch, optimizer)).item() for batch in loader]
        return sum(losses) / len(losses)

    def source(self) -> str:
        return capture(self)


def checked_loss(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise PlanError("`loss` must return a tensor with a single number, and not its item().")
    return loss
