"""Ready-made server optimizers. Their gradient is the global weights minus the round's aggregate."""

from numbers import Real

from declearn.optimizer.modules import MomentumModule

from fedmq.shared.errors import OptimizerError
from fedmq.shared.optim.pipeline import Optimizer
from fedmq.shared.optim.plugins import AdaptiveModule


class FedAvgM(Optimizer):
    """Server momentum (Hsu et al. 2019)."""

    def __init__(self, lr: float = 1.0, momentum: float = 0.9) -> None:
        if not isinstance(momentum, Real) or not 0 <= momentum < 1:
            raise OptimizerError(f"momentum must be at least 0 and below 1, not {momentum!r}.")
        super().__init__(lr, modules=[MomentumModule(float(momentum))])


class FedAdam(Optimizer):
    """Reddi et al. 2021. Unlike Adam, it does not correct for bias."""

    def __init__(self, lr: float, betas: tuple[float, float] = (0.9, 0.999), tau: float = 1e-8) -> None:
        super().__init__(lr, modules=[AdaptiveModule("adam", *_pair(betas), tau)])


class FedYogi(Optimizer):
    """Reddi et al. 2021."""

    def __init__(self, lr: float, betas: tuple[float, float] = (0.9, 0.999), tau: float = 1e-8) -> None:
        super().__init__(lr, modules=[AdaptiveModule("yogi", *_pair(betas), tau)])


class FedAdagrad(Optimizer):
    """Reddi et al. 2021, with momentum."""

    def __init__(self, lr: float, beta: float = 0.9, tau: float = 1e-8) -> None:
        super().__init__(lr, modules=[AdaptiveModule("adagrad", beta, 0.0, tau)])


def _pair(betas: tuple[float, float]) -> tuple[float, float]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise OptimizerError(f"betas must be two numbers, not {betas!r}.")
    return betas
