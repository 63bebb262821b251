"""Optimizers for nodes and for the server, built on declearn."""

from typing import TYPE_CHECKING

from fedmq.shared import lazy as _lazy

if TYPE_CHECKING:
    from fedmq.shared.optim.pipeline import Optimizer as Optimizer
    from fedmq.shared.optim.server import FedAdagrad as FedAdagrad
    from fedmq.shared.optim.server import FedAdam as FedAdam
    from fedmq.shared.optim.server import FedAvgM as FedAvgM
    from fedmq.shared.optim.server import FedYogi as FedYogi
    from fedmq.shared.optim.sklearn_model import SklearnModel as SklearnModel
    from fedmq.shared.optim.torch_model import TorchModel as TorchModel
    from fedmq.shared.optim.wrappers import DeclearnOptimizer as DeclearnOptimizer
    from fedmq.shared.optim.wrappers import NativeSklearnOptimizer as NativeSklearnOptimizer
    from fedmq.shared.optim.wrappers import NativeTorchOptimizer as NativeTorchOptimizer
    from fedmq.shared.optim.wrappers import build_optimizer as build_optimizer
else:
    __getattr__, __dir__ = _lazy.exports(
        __name__,
        {
            "shared.optim.pipeline": ["Optimizer"],
            "shared.optim.server": ["FedAdagrad", "FedAdam", "FedAvgM", "FedYogi"],
            "shared.optim.sklearn_model": ["SklearnModel"],
            "shared.optim.torch_model": ["TorchModel"],
            "shared.optim.wrappers": [
                "DeclearnOptimizer",
                "NativeSklearnOptimizer",
                "NativeTorchOptimizer",
                "build_optimizer",
            ],
        },
    )
