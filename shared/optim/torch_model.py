"""A torch module behind the common interface."""

import torch

from fedmq.shared.errors import OptimizerError
from fedmq.shared.optim.model import Model, Value, Values, check_fit, native


class TorchModel(Model):
    """A torch module as fedmq's optimizers see it: weights and gradients in dicts, by parameter name.

    The module is not copied, and is the attribute `model`.

    Example:
        model = TorchModel(torch.nn.Linear(3, 1))
        model.model(torch.ones(3)).sum().backward()
        model.apply_updates({name: -0.1 * gradient for name, gradient in model.get_gradients().items()})
    """

    model: torch.nn.Module

    def __init__(self, model: torch.nn.Module) -> None:
        if not isinstance(model, torch.nn.Module):
            raise OptimizerError(f"TorchModel wraps a torch.nn.Module, not {type(model).__name__}.")
        self.model = model

    def _trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def get_weights(self, trainable: bool = False) -> dict[str, torch.Tensor]:
        """A copy of the parameters and buffers, by name. With `trainable`, only the parameters that are not frozen."""
        tensors = self._trainable() if trainable else self.model.state_dict()
        return {name: tensor.detach().clone() for name, tensor in tensors.items()}

    def set_weights(self, weights: Values) -> None:
        own = self.model.state_dict()
        check_fit(weights, own, "The weights")
        for name, value in weights.items():
            own[name].copy_(torch.as_tensor(value))

    def get_gradients(self) -> dict[str, torch.Tensor]:
        """A copy of each trainable parameter's gradient. It is zero for one that `backward` has not reached."""
        return {
            name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.detach().to_dense().clone()
            for name, parameter in self._trainable().items()
        }

    def set_gradients(self, gradients: Values) -> None:
        own = self._trainable()
        check_fit(gradients, own, "The gradients")
        for name, value in gradients.items():
            own[name].grad = torch.as_tensor(value).to(own[name], copy=True)

    def apply_updates(self, updates: Values) -> None:
        own = self._trainable()
        check_fit(updates, own, "The updates")
        with torch.no_grad():
            for name, value in updates.items():
                own[name].add_(torch.as_tensor(value, device=own[name].device))

    def zero_grad(self) -> None:
        """Clear the module's gradients."""
        self.model.zero_grad()


@native.register(TorchModel)
def _as_tensor(model: TorchModel, value: Value) -> torch.Tensor:
    """The value as a tensor on the model's device, in at least single precision."""
    tensor = torch.as_tensor(value, device=next(model.model.parameters()).device)
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
