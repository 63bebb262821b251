"""The part of fedmq that reads rows and runs a model. To the plan's text, this package stands in for fedmq."""

import importlib
import sys

_PLANS = {"TorchPlan": "torch_plan", "SklearnPlan": "sklearn_plan"}

optim = sys.modules[f"{__name__}.optim"] = sys.modules[__name__]


def __getattr__(name: str) -> object:
    if name in _PLANS:
        return getattr(importlib.import_module(f"{__name__}.shared.plans.{_PLANS[name]}"), name)
    if not name[0].isupper():
        raise AttributeError(name)
    return type(name, (Exception,), {})  # A class that only training uses, or an error that the plan raises.
