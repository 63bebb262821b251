"""Optimizers for nodes and for the server, built on declearn.

- `Optimizer` is what a plan's `optimizer` hook may return, and what an experiment's `server_optimizer` takes.
- `FedAvgM`, `FedAdam`, `FedYogi` and `FedAdagrad` are ready-made ones for the server.
- `TorchModel`, `SklearnModel` and `build_optimizer` step a model as a node does. A plan does not need them.

Each name loads on first use, so importing this module loads neither declearn nor torch.
"""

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
