"""What a torch plan may not have under `dp`. The researcher checks it before a run, and each node again."""

import torch

from fedmq.shared.errors import PlanError
from fedmq.shared.plans.plan import overrides
from fedmq.shared.plans.torch_plan import TorchPlan


def require_suitable(plan: TorchPlan, model: torch.nn.Module) -> None:
    """Refuse the hooks and layers that cannot work when each row is alone in its batch and leaves only a gradient."""
    if own := [hook for hook in ("train_round", "step", "loader") if overrides(plan, hook)]:
        raise PlanError(
            f"With `dp`, the node draws the batches and takes the steps, so a plan cannot define `{own[0]}`."
        )
    for name, layer in model.named_modules():
        if problem := _problem(layer):
            raise PlanError(
                f"With `dp`, the layer {name or 'model'!r} ({type(layer).__name__}) cannot be used: it {problem}."
            )


def _problem(layer: torch.nn.Module) -> str | None:
    """Why a layer cannot be used, as the end of a sentence that starts with "it". None if it can."""
    if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) and layer.max_norm is not None:
        return "changes the weights that a row looks up. Leave out max_norm"
    keeps_statistics = getattr(layer, "track_running_stats", False)
    weights = list(layer.parameters())
    if keeps_statistics and weights and not any(weight.requires_grad for weight in weights):
        return None  # Frozen, it runs as in evaluation.
    if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):  # noqa: SLF001  They have no public base.
        return "needs the other rows of a batch. Use nn.GroupNorm or nn.LayerNorm"
    return "keeps statistics of the data. Give it track_running_stats=False" if keeps_statistics else None
