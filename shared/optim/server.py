"""Ready-made server optimizers. Their gradient is the global weights minus the round's aggregate."""

from numbers import Real

from declearn.optimizer.modules import MomentumModule

from fedmq.shared.errors import OptimizerError
from fedmq.shared.optim.pipeline import Optimizer
from fedmq.shared.optim.plugins import AdaptiveModule


class FedAvgM(Optimizer):
    """FedAvg with momentum on the server (Hsu et al. 2019), for an experiment's `server_optimizer`.

    Args:
        lr: The server's learning rate. At 1, and without momentum, this is plain FedAvg.
        momentum: The share of the last round's velocity that is kept, at least 0 and below 1.

    Example:
        fedmq.Experiment(plan, cohort, server_optimizer=fedmq.optim.FedAvgM(momentum=0.9))
    """

    def __init__(self, lr: float = 1.0, momentum: float = 0.9) -> None:
        if not isinstance(momentum, Real) or not 0 <= momentum < 1:
            raise OptimizerError(f"momentum must be at least 0 and below 1, not {momentum!r}.")
        super().__init__(lr, modules=[MomentumModule(float(momentum))])


class FedAdam(Optimizer):
    """Adam on the server (Reddi et al. 2021), for an experiment's `server_optimizer`. It does not correct for bias.

    Args:
        lr: The server's learning rate.
        betas: The decay of the mean of the rounds' changes, and of the mean of their squares.
        tau: What is added to the root of the mean of squares. The greater it is, the less the steps adapt.

    Example:
        fedmq.Experiment(plan, cohort, server_optimizer=fedmq.optim.FedAdam(0.01))
    """

    def __init__(self, lr: float, betas: tuple[float, float] = (0.9, 0.999), tau: float = 1e-8) -> None:
        super().__init__(lr, modules=[AdaptiveModule("adam", *_pair(betas), tau)])


class FedYogi(Optimizer):
    """Yogi on the server (Reddi et al. 2021), for an experiment's `server_optimizer`.

    It takes the arguments of `FedAdam`. Its mean of squares moves additively, so its steps grow more slowly when the
    rounds' changes become small.

    Example:
        fedmq.Experiment(plan, cohort, server_optimizer=fedmq.optim.FedYogi(0.01))
    """

    def __init__(self, lr: float, betas: tuple[float, float] = (0.9, 0.999), tau: float = 1e-8) -> None:
        super().__init__(lr, modules=[AdaptiveModule("yogi", *_pair(betas), tau)])


class FedAdagrad(Optimizer):
    """Adagrad with momentum on the server (Reddi et al. 2021), for an experiment's `server_optimizer`.

    Args:
        lr: The server's learning rate.
        beta: The decay of the mean of the rounds' changes. At 0 there is no momentum.
        tau: What is added to the root of the sum of squares. The greater it is, the less the steps adapt.

    Example:
        fedmq.Experiment(plan, cohort, server_optimizer=fedmq.optim.FedAdagrad(0.1))
    """

    def __init__(self, lr: float, beta: float = 0.9, tau: float = 1e-8) -> None:
        super().__init__(lr, modules=[AdaptiveModule("adagrad", beta_1=beta, beta_2=0.0, tau=tau)])


def _pair(betas: tuple[float, float]) -> tuple[float, float]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise OptimizerError(f"betas must be two numbers, not {betas!r}.")
    return betas
