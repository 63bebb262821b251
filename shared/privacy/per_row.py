"""Each row's own gradient of a torch model, from Opacus, and the sum of those after clipping."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch

from fedmq.shared.errors import PlanError
from fedmq.shared.extras import require_extra
from fedmq.shared.plans.plan import overrides
from fedmq.shared.plans.torch_plan import TorchPlan

_BUDGET = 1 << 26  # elements of per-row gradients that exist at one time
_REPLACEMENTS = {
    torch.nn.modules.batchnorm._BatchNorm: "mixes the rows of a batch. Use nn.GroupNorm or nn.LayerNorm",
    torch.nn.RNNBase: "hides its rows' gradients. Use opacus.layers.DPLSTM, DPGRU or DPRNN",
    torch.nn.MultiheadAttention: "hides its rows' gradients. Use opacus.layers.DPMultiheadAttention",
}


def require_suitable(plan: TorchPlan, model: torch.nn.Module) -> None:
    if own := [hook for hook in ("step", "loader") if overrides(plan, hook)]:
        raise PlanError(
            f"With `dp`, the node draws the batches and takes the steps, so a plan cannot define `{own[0]}`."
        )
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) and layer.max_norm is not None:
            raise PlanError(
                f"With `dp`, the layer {name or 'model'!r} cannot have max_norm: it shows which rows were used."
            )
        frozen = (own_weights := list(layer.parameters())) and not any(p.requires_grad for p in own_weights)
        # Frozen, a layer runs as in evaluation, unless it has no statistics to go by.
        harmless = frozen and getattr(layer, "track_running_stats", True)
        problem = next((why for kind, why in _REPLACEMENTS.items() if isinstance(layer, kind)), None)
        if not problem and getattr(layer, "track_running_stats", False):
            problem = "keeps statistics of the data. Give it track_running_stats=False"
        if problem and not harmless:
            raise PlanError(
                f"With `dp`, the layer {name or 'model'!r} ({type(layer).__name__}) cannot be used: it {problem}. "
                "Returning opacus.validators.ModuleValidator.fix(model) from `model` does that for you."
            )


class PerRow:
    def __init__(self, plan: TorchPlan, model: torch.nn.Module) -> None:
        require_suitable(plan, model)
        self._plan, self._model = plan, model
        for layer in model.modules():  # Opacus needs each layer's output as it was.
            if getattr(layer, "inplace", False):
                layer.inplace = False  # type: ignore[assignment]
        self._hooks = require_extra("opacus", "torch", "`dp` with a TorchPlan").GradSampleModule(model, strict=False)
        self._hooks.disable_hooks()
        self._parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        self.most_rows = max(1, _BUDGET // sum(tensor.numel() for tensor in self._parameters.values()))

    def clipped_sum(self, batches: Iterable[tuple[Any, int]], clip: float) -> tuple[dict[str, torch.Tensor], float]:
        """Also the sum of the rows' losses."""
        sums = {
            n: torch.zeros(t.shape, dtype=torch.promote_types(t.dtype, torch.float32), device=t.device)
            for n, t in self._parameters.items()
        }
        total, before = 0.0, {name: tensor.detach().clone() for name, tensor in self._parameters.items()}
        for batch, rows in batches:
            each, loss = self._gradients(batch, rows)
            norms = torch.stack([one.reshape(rows, -1).to(sums[n].dtype).norm(dim=1) for n, one in each.items()]).norm(
                dim=0
            )
            factors = torch.where(norms.isfinite(), clip / norms.clamp(min=clip), 0)
            for name, one in each.items():
                sums[name] += torch.tensordot(
                    factors.to(sums[name].dtype), one.to(sums[name].dtype).nan_to_num(0, 0, 0), 1
                )
            total += loss * rows
        for name, tensor in self._parameters.items():
            if (tensor != before[name]).logical_and(tensor == tensor).any():
                raise PlanError(f"With `dp`, only gradients may change the model, but `loss` has changed {name}.")
        return sums, total

    def _gradients(self, batch: Any, rows: int) -> tuple[dict[str, torch.Tensor], float]:
        self._hooks.zero_grad(set_to_none=True)
        self._hooks.enable_hooks()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Full backward hook")
                loss = self._plan.loss(self._model, batch)
                loss.backward()
            self._leave_padding()
            each = {name: getattr(tensor, "grad_sample", None) for name, tensor in self._parameters.items()}
            for name, tensor in self._parameters.items():
                if tensor.grad is not None and getattr(each[name], "shape", None) != (rows, *tensor.shape):
                    raise PlanError(
                        f"With `dp`, {name} needs a gradient for each row. It must be used by its layer's `forward`, "
                        "on inputs whose first axis is the batch."
                    )
            found = {name: one for name, one in each.items() if one is not None}
            self._require_whole(found)
            return found, loss.item()
        except RuntimeError as error:
            if "modified inplace" not in str(error):
                raise
            raise PlanError("With `dp`, a layer's output cannot change in place. Write h = h + x for h += x.") from None
        finally:
            self._hooks.disable_hooks()
            self._hooks.zero_grad(set_to_none=True)

    def _leave_padding(self) -> None:
        """Opacus would train an embedding's padding. Under DP it is held still, also in a layer that is tied to it."""
        for layer in self._model.modules():
            if isinstance(layer, torch.nn.Embedding) and layer.padding_idx is not None:
                rows, whole = getattr(layer.weight, "grad_sample", None), layer.weight.grad
                if rows is not None and whole is not None:
                    layer.weight.grad = whole.to_dense()
                    rows[:, layer.padding_idx] = layer.weight.grad[layer.padding_idx] = 0

    def _require_whole(self, each: dict[str, torch.Tensor]) -> None:
        """Opacus sees a weight only where its own layer uses it. The rest of its gradient would be dropped."""
        lost, size, rough = {}, 0.0, False
        for name, rows in each.items():
            if (whole := self._parameters[name].grad) is not None:
                lost[name] = float((rows.mean(dim=0) - whole.to_dense()).norm())
                size += float(rows.norm()) / len(rows) ** 0.5
                rough |= rows.element_size() < 4 or not rows.is_cpu
        for name, amount in lost.items():
            if amount > (0.05 if rough else 1e-4) * size + 1e-12:
                raise PlanError(
                    f"With `dp`, the rows' gradients of {name} do not add up. If `loss` has a penalty on it, give the "
                    "optimizer a weight_decay instead. Otherwise use it only through its layer, and without a "
                    "padding_mode or scale_grad_by_freq."
                )
